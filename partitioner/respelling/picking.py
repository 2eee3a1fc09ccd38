"""Picks by a mask or by indices with `index_select`, which copies whole rows.

The runtime's `index` and `gather` work out the place of each element, and take hundreds of times as long.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, is_float, is_item, item_of, operator_of, value_of
from xnnlower.partitioner.counted import counted_symbols, is_bounded, may_be_zero
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.editing import derived, spell_as

DECOMPOSED = ()
_COORDINATES = (aten.nonzero.default, aten.argwhere.default)
_COORDINATES_BY_AXIS = (aten.where.default, aten.nonzero_numpy.default)
_NEVER_NEGATIVE = ("topk", "sort", "argsort", "argmax", "argmin", "nms")
_NO_END = 2**62


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(_slow_calls(program, policy))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    found = list(_slow_calls(program, policy))
    for node, respell in found:
        respell(node)
    return bool(found)


def _slow_calls(program: ExportedProgram, policy: Policy) -> Iterator[tuple[fx.Node, Callable[[fx.Node], None]]]:
    constants = None
    for node in calls_in(program):
        if node.target is aten.index.Tensor and _picks_rows(node):
            constants = constants or policy.constants(program)
            if node not in constants and policy.objection(node, constants):
                yield node, _respell_index
        elif node.target is aten.gather.default and _repeated_index(node):
            yield node, _respell_gather
        elif node.target in (*_COORDINATES, *_COORDINATES_BY_AXIS) and not _is_flattened(node):
            yield node, _respell_coordinates
        elif node.target is aten.slice.Tensor and _may_pass_the_end(node):
            yield node, _respell_slice
        elif node.target is aten.masked_select.default and _masks_each_element(node):
            yield node, _respell_selection
        elif node.target is aten.index_select.default and _is_along_a_count(node):
            yield node, lambda node: spell_as(node, take, *node.args)
        elif _is_repetition(node):
            yield node, _respell_repetition


def true_positions(mask: Tensor) -> Tensor:
    """In the flattened mask. torch lays out `nonzero` by columns, which no kernel of the runtime but a view takes."""
    return mask.flatten().nonzero().view(-1)


def take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The runtime's `index_select` refuses an empty axis, also where it is to take nothing from it."""
    if may_be_zero(x.shape[axis]):
        x = aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis % x.dim()) + [0, 1])
    return x.contiguous().index_select(axis, positions)


def from_the_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index)


def _given_indices(node: fx.Node) -> dict[int, fx.Node]:
    return {axis: index for axis, index in enumerate(arguments_of(node)["indices"]) if index is not None}


def _is_mask(index: fx.Node) -> bool:
    return value_of(index).dtype in (torch.bool, torch.uint8)


def _picks_rows(node: fx.Node) -> bool:
    """Integers that are picked by integers mostly prepare a mask, and are not worth another tracing."""
    given = _given_indices(node)
    if any(map(_is_mask, given.values())):
        return len(given) == 1
    return max(given) - min(given) < len(given) and (is_float(node) or bool(counted_symbols(value_of(node))))


def _respell_index(node: fx.Node) -> None:
    given = _given_indices(node)
    (axis, first), *_ = given.items()
    if _is_mask(first):
        spell_as(node, _rows, node.args[0], axis, value_of(first).dim(), derived(first, true_positions))
    else:
        wraps = [operator_of(item_of(x)[0] if is_item(x) else x) not in _NEVER_NEGATIVE for x in given.values()]
        spell_as(node, _indexed, node.args[0], axis, list(given.values()), wraps)


def _rows(x: Tensor, axis: int, axes: int, positions: Tensor) -> Tensor:
    """The positions count through these axes as if they were one."""
    rows = take(x.flatten(axis, axis + axes - 1), axis, positions.reshape(-1))
    return rows.view(*x.shape[:axis], *positions.shape, *x.shape[axis + axes :])


def _indexed(x: Tensor, axis: int, indices: Sequence[Tensor], wraps: Sequence[bool]) -> Tensor:
    positions = None
    for index, size, may_be_negative in zip(indices, x.shape[axis:], wraps, strict=False):
        index = from_the_start(index, size) if may_be_negative else index
        positions = index if positions is None else positions.long() * size + index
    assert positions is not None
    return _rows(x, axis, len(indices), positions)


def _repeated_index(gather: fx.Node) -> fx.Node | None:
    """What is expanded or repeated to the gather's index, if it is the same all along each whole row."""
    given = arguments_of(gather)
    x, index = value_of(given["x"]), given["index"]
    if operator_of(index) not in ("expand", "expand_as", "repeat") or not x.dim():
        return None
    small, axis = value_of(index.args[0]), given["dim"] % x.dim()
    if small.dim() != x.dim() or axis == x.dim() - 1:
        return None
    sizes = [
        *zip(small.shape, [*x.shape[:axis], value_of(index).shape[axis], *[1] * x.dim()], strict=False),
        *(pair for i, pair in enumerate(zip(value_of(index).shape, x.shape, strict=True)) if i != axis),
    ]
    return index.args[0] if all(statically_known_true(a == b) for a, b in sizes) else None


def _respell_gather(node: fx.Node) -> None:
    spell_as(node, _gathered, node.args[0], arguments_of(node)["dim"] % value_of(node).dim(), _repeated_index(node))


def _gathered(x: Tensor, axis: int, index: Tensor) -> Tensor:
    starts = torch.arange(math.prod(x.shape[:axis])).view(*x.shape[:axis], 1) * x.shape[axis]
    return _rows(x, 0, axis + 1, starts + index.reshape(index.shape[: axis + 1]))


def _is_flattened(node: fx.Node) -> bool:
    readers = {operator_of(user) for user in node.users}
    return value_of(node.all_input_nodes[0]).dim() <= 1 and readers <= {"view", "reshape", "flatten", "sym_size"}


def _respell_coordinates(node: fx.Node) -> None:
    (mask,) = node.all_input_nodes
    spell_as(node, _coordinates, mask, derived(mask, true_positions), node.target in _COORDINATES)


def _coordinates(mask: Tensor, positions: Tensor, is_stacked: bool) -> Any:
    by_axis: list[Tensor] = []
    for size in reversed(mask.shape[1:]):
        outer = torch.div(positions, size, rounding_mode="trunc")
        by_axis.insert(0, positions - outer * size)
        positions = outer
    if not is_stacked:
        return [positions.clone(), *by_axis]
    return torch.stack([positions, *by_axis], 1) if by_axis else positions.unsqueeze(1)


def _may_pass_the_end(node: fx.Node) -> bool:
    """ExecuTorch fails to export a slice unless it knows whether the bounds lie within the axis."""
    given = arguments_of(node)
    bounds = given["start"] or 0, _NO_END if given["end"] is None else given["end"]
    is_fixed = all(isinstance(bound, int) for bound in (*bounds, given["step"]))
    return is_fixed and _is_along_a_count(node) and (bounds[0] != 0 or bounds[1] < _NO_END)


def _is_along_a_count(node: fx.Node) -> bool:
    given = arguments_of(node)
    return bool(counted_symbols((value_of(given["x"]).shape or (1,))[given["dim"]]))


def _respell_slice(node: fx.Node) -> None:
    given = arguments_of(node)
    end = None if given["end"] is None or given["end"] >= _NO_END else given["end"]
    spell_as(node, _sliced, given["x"], given["dim"], given["start"] or 0, end, given["step"])


def _sliced(x: Tensor, axis: int, start: int, end: int | None, step: int) -> Tensor:
    size = x.shape[axis]
    if statically_known_true(size >= abs(start) + abs(end or 0)):
        return aten.slice(x, axis, start, end, step)

    # ExecuTorch's checks reject the lesser of two sizes, so the length is counted.
    places = torch.arange(size)
    first = (start + size if start < 0 else start) + torch.zeros((), dtype=torch.int64)
    offsets = places - first.clamp(min=0)
    is_taken = (offsets >= 0) & (offsets % step == 0) if step > 1 else offsets >= 0
    positions = true_positions(is_taken if end is None else is_taken & (places < (end + size if end < 0 else end)))
    most = -start if start < 0 else end
    if most is not None and most >= 0:
        torch._check(positions.shape[0] <= most)
    return take(x, axis, positions)


def _respell_selection(node: fx.Node) -> None:
    x, mask = node.args
    assert isinstance(mask, fx.Node)
    spell_as(node, _rows, x, 0, value_of(mask).dim(), derived(mask, true_positions))


def _masks_each_element(node: fx.Node) -> bool:
    shapes = {tuple(map(str, value_of(x).shape)) for x in node.all_input_nodes}
    return len(shapes) == 1 and shapes != {()}


def _is_repetition(node: fx.Node) -> bool:
    if node.target not in (aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor):
        return False
    given = arguments_of(node)
    if not is_bounded(value_of(node)):
        return False  # It is left as it is for the message that says so.
    return not (
        statically_known_true(value_of(given["repeats"]).numel() == 1) or isinstance(given["output_size"], fx.Node)
    )


def _respell_repetition(node: fx.Node) -> None:
    given = arguments_of(node)
    positions = derived(given["repeats"], _repeated_positions, given["output_size"])
    if "x" not in given:
        spell_as(node, torch.clone, positions)
    else:
        rank = value_of(given["x"]).dim()
        axis, axes = (0, rank) if given["dim"] is None else (given["dim"] % rank, 1)
        spell_as(node, _rows, given["x"], axis, axes, positions)


def _repeated_positions(repeats: Tensor, length: int | None) -> Tensor:
    """ExecuTorch's checks reject `repeat_interleave`. Each position is the number of runs that have ended by then."""
    ends = repeats.cumsum(0)
    length = repeats.sum().item() if length is None else length  # type: ignore[assignment]
    assert length is not None
    torch._check(length >= 0)
    endings = torch.zeros(length + 1, dtype=torch.int64).scatter_add(0, ends, torch.ones_like(ends))
    return endings.cumsum(0)[:length]
