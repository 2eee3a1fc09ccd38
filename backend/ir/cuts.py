"""A stretch of a node's result along one axis: what it is computed from, and the nodes that compute it alone."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import (
    Size,
    always,
    count_varying,
    divides,
    example,
    example_shape,
    pointwise,
    product,
    replaced,
    smallest,
)
from xnnlower.serialization import graph as wire
from xnnlower.serialization.graph import BINARY, CONCATENATIONS, POOLINGS, UNARY, Datatype, Op


class Cut(NamedTuple):
    """Where a reshape has merged a batch into the axis, the stretch recurs in each of its `repeats`.

    Bounds that count from the end of a dynamic axis are dynamic too.
    """

    axis: int
    start: Size
    stop: Size
    repeats: Size = 1

    def period(self, node: Node) -> Size:
        return node.shape[self.axis] // self.repeats

    @property
    def length(self) -> Size:
        return self.stop - self.start

    def share(self, node: Node) -> float:
        return example(self.length) / example(self.period(node))

    def shape(self, node: Node) -> tuple[Size, ...]:
        return replaced(node.shape, self.axis, self.repeats * self.length)


Reads = Sequence[tuple[Node, Cut | None]]  # None is the whole value.


class Step(NamedTuple):
    cut: Cut  # What it makes, which may be more than was asked.
    reads: Reads
    build: Callable[..., Node]  # From what it reads.


def hull(first: Cut | None, second: Cut | None) -> Cut | None:
    if first is None or second is None or (first.axis, first.repeats) != (second.axis, second.repeats):
        return None
    if count_varying([first.start - second.start, first.stop - second.stop]):
        return None
    return first._replace(start=pointwise(min, first.start, second.start), stop=pointwise(max, first.stop, second.stop))


def step_of(node: Node, cut: Cut) -> Step | None:
    """None if the node can only be computed whole."""
    rule = None if node.is_constant else _RULES.get(node.op)
    step = rule and rule(node, cut)
    return step if step and step.cut.period(node) != step.cut.length else None


def built(order: Sequence[Node], steps: Mapping[Node, Step]) -> dict[Node, Node]:
    """Each of these nodes anew, as its step has it, or whole if it has none. Any other node stays as it is."""
    new: dict[Node, Node] = {}
    known = {source for node in order for source in node.inputs}

    def read(source: Node, wanted: Cut | None) -> Node:
        if wanted and source in steps:
            shift = steps[source].cut.start
            wanted = wanted._replace(start=wanted.start - shift, stop=wanted.stop - shift)
        return taken(new.get(source, source), wanted) if wanted else new.get(source, source)

    for node in order:
        if step := steps.get(node):
            new[node] = step.build(*itertools.starmap(read, step.reads))
        else:
            new[node] = node.but(inputs=tuple(new.get(source, source) for source in node.inputs))
        for fresh in in_order([new[node]], known):
            known.add(fresh)
            fresh.origins = fresh.origins or node.origins
    return new


def taken(node: Node, cut: Cut) -> Node:
    if cut.repeats == 1:
        return nodes.narrow(node, cut.axis, cut.start, cut.length)
    if cut.period(node) == cut.length:
        return node
    outer, inner = product(node.shape[: cut.axis]) * cut.repeats, product(node.shape[cut.axis + 1 :])
    periods = nodes.reshape(node, (outer, cut.period(node), inner))
    return nodes.reshape(nodes.narrow(periods, 1, cut.start, cut.length), cut.shape(node))


def _reading(node: Node, cut: Cut, *cuts: Cut | None, **changes: object) -> Step:
    """The same node, on these cuts of its first inputs."""
    reads = list(itertools.zip_longest(node.inputs, cuts))
    return Step(cut, reads, lambda *inputs: node.but(inputs=inputs, shape=cut.shape(node), **changes))


def _broadcast(operand: Node, node: Node, cut: Cut) -> Cut | None:
    axis = cut.axis - (node.rank - operand.rank)
    return None if axis < 0 or operand.shape[axis] == 1 else cut._replace(axis=axis)


def _elementwise(node: Node, cut: Cut) -> Step | None:
    if node.type.datatype is Datatype.QDINT8:
        return _by_rows(node, cut) if node.type.quantization == wire.PerToken(1) else None
    return _reading(node, cut, *(_broadcast(operand, node, cut) for operand in node.inputs))


def _by_rows(node: Node, cut: Cut) -> Step | None:
    return _reading(node, cut, cut) if cut.axis < node.rank - 1 else None


def _by_outputs(layer: Node, cut: Cut, **changes: object) -> Step | None:
    filter = layer.inputs[1]
    if cut.repeats != 1 or filter.op is not Virtual.CONSTANT or filter.params.shared:
        return None
    return _reading(layer, cut, None, *[cut._replace(axis=0)] * (len(layer.inputs) - 1), **changes)


def _product(node: Node, cut: Cut) -> Step:
    if cut.axis == node.rank - 1:
        right = node.inputs[1].rank - (2 if node.flags & wire.TRANSPOSE_WEIGHTS else 1)
        return _reading(node, cut, None, cut._replace(axis=right))
    left, right_batch = (_broadcast(operand, node, cut) for operand in node.inputs)
    return _reading(node, cut, left, right_batch if cut.axis < node.rank - 2 else None)


def _mean(node: Node, cut: Cut) -> Step | None:
    last = node.source.rank - 1
    if cut.axis == node.rank - 1:
        return _reading(node, cut, cut._replace(axis=last))
    return _reading(node, cut, cut) if cut.axis < last - 2 else None


def _reshaped(node: Node, cut: Cut) -> Step | None:
    source, periods = node.source, product(node.shape[: cut.axis]) * cut.repeats
    axis = max((i for i in range(source.rank) if divides(product(source.shape[:i]), periods)), default=None)
    if axis is None or not divides(repeats := periods // product(source.shape[:axis]), source.shape[axis]):
        return None
    ours, theirs = cut.period(node), source.shape[axis] // repeats
    read = Cut(axis, cut.start, cut.stop, repeats)
    if ours != theirs:
        if not (isinstance(ours, int) and isinstance(theirs, int)):
            return None
        # Both shapes can be cut only where the period's common blocks end.
        blocks = math.gcd(ours, theirs)
        first, end = cut.start * blocks // ours, (cut.stop * blocks + ours - 1) // ours
        cut = cut._replace(start=first * ours // blocks, stop=end * ours // blocks)
        read = read._replace(start=first * theirs // blocks, stop=end * theirs // blocks)
    return Step(cut, [(source, read)], lambda part: nodes.reshape(part, cut.shape(node)))


def _sliced(node: Node, cut: Cut) -> Step | None:
    offsets, sizes, axis = node.params.offsets, node.params.sizes, cut.axis
    if cut.repeats != 1 and node.shape[axis] != node.source.shape[axis]:
        return None
    rest = wire.Slice(*((*each[:axis], 0, *each[axis + 1 :]) for each in (offsets, sizes)))
    read, shape = cut._replace(start=cut.start + offsets[axis], stop=cut.stop + offsets[axis]), cut.shape(node)
    return Step(
        cut, [(node.source, read)], lambda x: x if x.shape == shape else node.reading(x, params=rest, shape=shape)
    )


def _from_end(node: Node, cut: Cut) -> Step | None:
    axis, dropped = node.params
    if cut.axis != axis:
        return _reading(node, cut, cut)
    start = node.source.shape[axis] - dropped - node.shape[axis]
    read = cut._replace(start=start + cut.start, stop=start + cut.stop)
    return Step(cut, [(node.source, read)], lambda part: part) if cut.repeats == 1 else None


def own_step(slice: Node, axis: int) -> Step | None:
    """All of a slice, from only that stretch of its source that it keeps along this axis."""
    whole = Cut(axis, 0, slice.shape[axis])
    if slice.op is Virtual.FROM_END:
        return _from_end(slice, whole)
    return _sliced(slice, whole) if isinstance(whole.stop, int) else None


def _clipped(node: Node, cut: Cut, start: Size, stop: Size) -> tuple[Cut, int, int] | None:
    """The part of a stretch that lies within the node's source, and how much lies before and after that."""
    size = node.source.shape[cut.axis]
    within = Cut(cut.axis, pointwise(max, start, 0), pointwise(min, stop, size))
    before, after = within.start - start, stop - within.stop
    if cut.repeats != 1 or not (isinstance(before, int) and isinstance(after, int)):
        return None
    # What lies at a fixed distance from one end must be there at the smallest size.
    fixed = [bound for bound in (within.stop, size - within.start) if isinstance(bound, int)]
    is_there = always(operator.gt, within.length, 0) and max(fixed, default=0) <= smallest(size)
    return (within, before, after) if is_there else None


def _padded(node: Node, cut: Cut) -> Step | None:
    before, after = list(node.params.pre_paddings), list(node.params.post_paddings)
    read = cut
    if before[cut.axis] or after[cut.axis]:
        if not (clipped := _clipped(node, cut, cut.start - before[cut.axis], cut.stop - before[cut.axis])):
            return None
        read, before[cut.axis], after[cut.axis] = clipped
    return Step(cut, [(node.source, read)], lambda x: nodes.pad(x, before, after, node.params.padding_value))


def _within(position: int, size: int) -> int:
    return min(max(position, 0), size)


def _joined(node: Node, cut: Cut) -> Step | None:
    if cut.axis != node.params.axis:
        return _reading(node, cut, *[cut] * len(node.inputs))
    reads, sizes = [], [part.shape[cut.axis] for part in node.inputs]
    for part, size, start in zip(node.inputs, sizes, itertools.accumulate(sizes, initial=0), strict=False):
        first, end = (pointwise(_within, bound - start, size) for bound in (cut.start, cut.stop))
        if any(count_varying([bound, size - bound]) == 2 for bound in (first, end)):
            return None  # It has no fixed distance from either end.
        reads += [(part, Cut(cut.axis, first, end))] * (first != end)
    return Step(cut, reads, lambda *parts: nodes.concatenate(parts, cut.axis)) if cut.repeats == 1 else None


def _windowed(node: Node, cut: Cut) -> Step | None:
    if node.source.type.datatype is Datatype.QDINT8:
        return None
    if cut.axis in (1, 2):
        return _slid(node, cut)
    if cut.axis == 0 or node.op in POOLINGS:
        return _reading(node, cut, cut)
    if node.op is not Op.Conv2d or node.params.groups > 1:
        return None
    return _by_outputs(node, cut, params=dataclasses.replace(node.params, group_output_channels=cut.length))


def _slid(node: Node, cut: Cut) -> Step | None:
    """Along the height or width. What the window's reach has beyond the source becomes the new padding."""
    name, near, far = ("height", "top", "bottom") if cut.axis == 1 else ("width", "left", "right")
    stride, extent, dilation = (getattr(node.params, f"{field}_{name}") for field in ("stride", "extent", "dilation"))
    if node.flags & wire.SAME_PADDING or (node.op in POOLINGS and dilation > 1):
        return None
    is_transposed, padding = node.op is Op.ConvTranspose2d, getattr(node.params, f"padding_{near}")
    if not (reach := (_spread_from if is_transposed else _covered)(node, cut, stride, extent, padding)):
        return None
    read, before, after = reach
    changes = {f"padding_{near}": before, f"padding_{far}": after}
    if is_transposed:
        changes[f"adjustment_{name}"] = 0
    return _reading(node, cut, read, params=dataclasses.replace(node.params, **changes))


def _covered(node: Node, cut: Cut, stride: int, extent: int, padding: int) -> tuple[Cut, int, int] | None:
    return _clipped(node, cut, cut.start * stride - padding, (cut.stop - 1) * stride - padding + extent)


def _spread_from(node: Node, cut: Cut, stride: int, extent: int, padding: int) -> tuple[Cut, int, int] | None:
    """A transposed convolution's padding is what it drops of the stretch that its pixels spread over."""
    start, stop = cut.start + padding, cut.stop + padding
    if not (clipped := _clipped(node, cut, (start - extent) // stride + 1, (stop - 1) // stride + 1)):
        return None
    read = clipped[0]
    before, after = start - read.start * stride, (read.stop - 1) * stride + extent - stop
    return (
        (read, before, after)
        if isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0
        else None
    )


def _resized(node: Node, cut: Cut) -> Step | None:
    if cut.axis in (0, 3):
        return _reading(node, cut, cut)
    old, new = node.source.shape[cut.axis], node.shape[cut.axis]
    if node.flags & wire.ALIGN_CORNERS or cut.repeats != 1 or not (isinstance(old, int) and isinstance(new, int)):
        return None
    # Samples fall alike in each block. A block more on both sides keeps the edge rule away from the stretch.
    blocks = math.gcd(old, new)
    start, stop = example_shape(cut[1:3])
    first, end = max(start * blocks // new - 1, 0), min(-(-stop * blocks // new) + 1, blocks)
    wide = Cut(cut.axis, first * new // blocks, end * new // blocks)
    params = dataclasses.replace(node.params, **{"new_height" if cut.axis == 1 else "new_width": wide.length})
    step = _reading(node, wide, Cut(cut.axis, first * old // blocks, end * old // blocks), params=params)
    inner = cut._replace(start=cut.start - wide.start, stop=cut.stop - wide.start)
    return Step(cut, step.reads, lambda part: taken(step.build(part), inner)) if end - first < blocks else None


_RULES: dict[Op | Virtual, Callable[[Node, Cut], Step | None]] = {
    **dict.fromkeys([*UNARY, *BINARY, Op.Convert, Virtual.SETTLE], _elementwise),
    **dict.fromkeys([Op.Softmax, Virtual.DYNAMIC_QUANTIZE], _by_rows),
    **dict.fromkeys([*wire.CONVOLUTIONS, *POOLINGS], _windowed),
    **dict.fromkeys(CONCATENATIONS, _joined),
    Op.FullyConnected: lambda node, cut: _by_rows(node, cut) or _by_outputs(node, cut),
    Virtual.FIRST_GREATEST: lambda node, cut: _reading(node, cut, cut) if cut.axis != 2 else None,
    Op.BatchMatrixMultiply: _product,
    Op.GlobalAvgPooling2d: _mean,
    Op.StaticTranspose: lambda node, cut: _reading(node, cut, cut._replace(axis=node.params.perm[cut.axis])),
    Op.StaticReshape: _reshaped,
    Op.StaticSlice: _sliced,
    Virtual.FROM_END: _from_end,
    Op.StaticConstantPad: _padded,
    Op.StaticResizeBilinear2D: _resized,
}
