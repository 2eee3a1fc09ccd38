"""Slicing, padding and joining along a logical axis, in the layout that the data already has."""

from collections.abc import Callable, Sequence

import torch

from xnnlower.backend.builder.alignment import leader, split_alike
from xnnlower.backend.builder.elementwise import as_tensor
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import Size, Varying, count_varying, divides, example, product, replaced


def static(size: Size, what: str) -> int:
    if isinstance(size, Varying):
        raise NeedsStaticSize(f"{what} depends on a dynamic size")
    return size


def _along(
    tensors: Sequence[Tensor],
    axis: int,
    length: Size,
    emit: Callable[[list[Node], int, int], Node],
    alone: bool = False,
) -> Tensor:
    """Change one axis to `length` with `emit(nodes, node axis, elements per index)`."""
    shape = replaced(tensors[0].shape, axis, length)
    rigid = count_varying(shape) > 1 or any(tensor.is_rigid for tensor in tensors)
    parts, owners = (list(tensors), list(range(len(shape)))) if rigid else split_alike(tensors, whole=[axis])
    at, first = owners.index(axis), leader(parts)

    def may_join(head: int, other: int) -> bool:
        # Rows 2:5 of [8, 10] are elements 20:50 of [80], so the axis may stay merged with static axes that follow it in
        # memory. Merged with one that precedes it, its part would not be one stretch.
        return not rigid and other != at and (head != at or not (alone or isinstance(first.shape[other], Varying)))

    groups = first.grouping((i for i, size in enumerate(first.shape) if size != 1 or i == at), may_join)
    (stored_axis,) = (i for i, group in enumerate(groups) if at in group)
    step = example(product(first.shape[i] for i in groups[stored_axis][1:]))
    node = emit([part.stored(groups) for part in parts], stored_axis, step)
    nodes.within_rank(node.shape)
    return Tensor.restored(node, groups, replaced(first.shape, at, length)).reshape(shape)


def narrow(x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    if length == x.shape[axis]:
        return x
    shape, core = replaced(x.shape, axis, length), x.unexpanded()
    if core.shape[axis] == 1:
        return core.expand(shape)
    outer, *inner = core.coalesced().axes[axis]
    step = product(piece.size for piece in inner)
    if inner and not core.is_rigid and divides(step, start) and divides(step, length):
        # Cutting the outermost piece alone spares putting a scrambled axis in order.
        pieces = core.reshape((*core.shape[:axis], outer.size, step, *core.shape[axis + 1 :]))
        return (
            narrow(pieces, axis, start // step, length // step)
            .reshape(replaced(core.shape, axis, length))
            .expand(shape)
        )
    cut = _along([core], axis, length, lambda xs, at, step: nodes.narrow(xs[0], at, start * step, length * step))
    return cut.expand(shape)


def strided(x: Tensor, axis: int, start: int, count: Size, step: int) -> Tensor:
    """`count` elements, `step` apart, on a static axis."""
    if step == 1 or count == 1:
        return narrow(x, axis, start, count)
    size, count = static(x.shape[axis], "a slice with a step"), static(count, "a slice with a step")
    # Whole steps are cut out, beginning early rather than padding where the axis allows.
    begin = max(0, min(start, size - count * step))
    rows = pad(x, axis, -begin, begin + count * step - size)
    rows = rows.reshape((*x.shape[:axis], count, step, *x.shape[axis + 1 :]))
    return narrow(rows, axis + 1, start - begin, 1).squeeze(axis + 1)


def pad(x: Tensor, axis: int, before: int, after: int, value: float = 0.0) -> Tensor:
    """Negative amounts crop."""
    x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    before, after = max(before, 0), max(after, 0)
    if before == after == 0:
        return x
    length = x.shape[axis] + before + after
    return _along([x], axis, length, lambda xs, at, step: nodes.pad_axis(xs[0], at, before * step, after * step, value))


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    if len({replaced(tensor.shape, axis, 1) for tensor in tensors}) > 1:
        raise NeedsStaticSize("the operands' dynamic sizes are not known to be equal")
    length = sum(tensor.shape[axis] for tensor in tensors)
    return _along(tensors, axis, length, lambda xs, at, _: nodes.concatenate(xs, at))


def sliding_windows(x: Tensor, axis: int, size: int, step: int, count: int) -> Tensor:
    """A static axis becomes two: the windows, and the elements of each."""
    parts = -(-size // step)
    rows = count + parts - 1
    whole_steps = pad(x, axis, 0, rows * step - static(x.shape[axis], "a sliding window"))
    steps = whole_steps.reshape((*x.shape[:axis], rows, step, *x.shape[axis + 1 :]))
    shifted = [narrow(narrow(steps, axis, i, count), axis + 1, 0, min(step, size - i * step)) for i in range(parts)]
    return concatenate(shifted, axis + 1)


def gather(x: Tensor, axis: int, indices: Tensor | Sequence[int]) -> Tensor:
    """The elements at constant indices. A pass turns their runs into slices, once it can read them."""
    index = (indices if isinstance(indices, Tensor) else as_tensor(torch.tensor(indices))).stored([])
    static(x.shape[axis], "indexing")
    count = product(index.shape)

    def emit(xs: list[Node], at: int, _: int) -> Node:
        return Node(Virtual.GATHER, (xs[0], index), replaced(xs[0].shape, at, count), at)

    return _along([x], axis, count, emit, alone=True)


def repeat_each(x: Tensor, axis: int, times: int) -> Tensor:
    """Every element `times` times in a row. Nothing is copied until a node needs the copies."""
    copies = x.unsqueeze(axis + 1)
    copies = copies.expand(replaced(copies.shape, axis + 1, times))
    return copies.reshape(replaced(x.shape, axis, x.shape[axis] * times))


def runs_of(indices: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs
