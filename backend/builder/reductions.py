"""Means, sums and maxima over any axes. Reduced axes stay, at size 1."""

import contextlib
import functools
import itertools
from collections.abc import Collection

import torch

from xnnlower.backend.builder.alignment import split_alike
from xnnlower.backend.builder.elementwise import add, as_tensor, divide, multiply, scaled, subtract, unary
from xnnlower.backend.builder.movement import narrow, pad
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, pool, running_total
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import Shape, Size, Varying, count_varying, largest, may_be_empty, planned, product
from xnnlower.serialization.graph import SAME_PADDING, Op, Pooling

_LONGEST_DYNAMIC_WINDOW = 2**16
_LANES = (32, 16, 8)
# Elements are added one after another, so rounding errors grow with their number.
_LONGEST_SERIAL_SUM = 256
_LONGEST_SINGLE_STAGE = 2**12
_STRETCH = 25  # The most taps that a depthwise kernel has.


def _reduced_shape(shape: Shape, axes: Collection[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _pieces(x: Tensor, axes: Collection[int]) -> tuple[Tensor, list[int]]:
    """`x` with an axis for each piece, and those of them that are to be reduced.

    XNNPACK's mean is fast only if an axis that it keeps, its "lanes", is innermost in memory. So a mean over a last
    axis of 768 is taken over [24, 32]: first down the 24 rows, 32 lanes at a time, and then across the lanes.
    """
    (x,), owners = split_alike([x])
    core = x.unexpanded()
    order = [axis for axis in core.memory_order() if core.shape[axis] != 1]
    if order and owners[last := order[-1]] in axes and not x.is_rigid:
        size = x.shape[last]
        serves_as_lanes = len(order) > 1 and owners[order[-2]] in axes and largest(size) <= 2 * max(_LANES)
        lanes = next((n for n in _LANES if isinstance(size, int) and size % n == 0 and size > 2 * n), None)
        if lanes and not serves_as_lanes:
            x = x.reshape((*x.shape[:last], size // lanes, lanes, *x.shape[last + 1 :]))
            owners.insert(last, owners[last])
    return x, [axis for axis, owner in enumerate(owners) if owner in axes]


def _mean_groups(x: Tensor, reduced: list[int]) -> list[list[int]]:
    """A layout for GlobalAvgPooling2d that takes in as many of the axes as it can without a transpose."""
    order = [axis for axis in x.memory_order() if x.shape[axis] != 1]
    runs = [list(run) for is_reduced, run in itertools.groupby(order, reduced.__contains__) if is_reduced]
    run = max(runs, key=lambda run: largest(product(x.shape[axis] for axis in run)))
    is_long = largest(product(x.shape[axis] for axis in run)) > _LONGEST_SERIAL_SUM
    if len(run) > 1 and run[-1] == order[-1] and (is_long or largest(x.shape[run[-1]]) >= min(_LANES)):
        run = run[:-1]
    area = product(x.shape[axis] for axis in run)
    may_part = x.is_rigid or count_varying(x.shape) < 2
    if _is_too_long(area) and may_part:
        run = run[-1:]  # Such an area can't be folded into a square, so it is taken row by row.
    end = order.index(run[-1]) + 1
    inner = order[end:]
    if x.is_rigid:
        run = run[-2:]
        outer = [axis for axis in order if axis not in run and axis not in inner[-1:]]
        # A change of rank would cost three passes.
        units: list[list[int]] = [[]] * (x.node.rank - len(outer) - 3)
        return [*units, *([axis] for axis in outer), run[:-1], run[-1:], inner[-1:]]
    groups = x.grouping(order, lambda first, other: (first in run) == (other in run))
    if len(groups) >= 3 and [*groups[-3], *groups[-2]] == run:
        return groups
    return [order[: end - len(run)], [], run, inner]


def _mean_in_stages(source: Node) -> Node:
    """`nodes.mean`, with a very long one folded into a square and taken down the columns first."""
    *outer, height, width, channels = source.shape
    area = height * width
    if (
        isinstance(area, Varying)
        or area <= _LONGEST_SINGLE_STAGE
        or isinstance(channels, Varying)
        or count_varying(outer) > 1
    ):
        return nodes.mean(source)
    columns = 1 << area.bit_length() // 2
    rows, batch = -(-area // columns), product(outer)
    flat = nodes.pad_axis(nodes.reshape(source, (batch, area * channels)), 1, 0, (rows * columns - area) * channels)
    partial = nodes.mean(nodes.reshape(flat, (batch, 1, rows, columns * channels)))
    result = nodes.mean(nodes.reshape(partial, (*outer, 1, columns, channels)))
    return scaled(Tensor.of(result), rows * columns / area).contiguous()


def _mean_of_stretches(x: Tensor, axis: int, axes: Collection[int]) -> Tensor:
    """A dynamic axis can't be folded, so a filter sums it stretch by stretch. Zeros fill the last one."""
    column = functools.reduce(lambda part, other: narrow(part, other, 0, 1), set(range(x.rank)) - {axis}, x)
    counts = add(Tensor.of(nodes.zeros_along(column.reshape((x.shape[axis],)).contiguous(), 0)), 1.0)
    stretch = Slide(_STRETCH, _STRETCH, after=_STRETCH - 1)
    while planned(x.shape[axis]) > _LONGEST_SERIAL_SUM:
        x, counts = pool(Op.DepthwiseConv2d, x, {axis: stretch}), pool(Op.DepthwiseConv2d, counts, {0: stretch})
    return divide(mean(x, axes), mean(counts, [0]))


def _is_too_long(size: Size) -> bool:
    return isinstance(size, Varying) and planned(size) > _LONGEST_SINGLE_STAGE


def mean(x: Tensor, axes: Collection[int]) -> Tensor:
    if any(may_be_empty(x.shape[axis]) for axis in axes):
        return divide(total(x, axes), count(x, axes))
    for axis in axes:
        if _is_too_long(x.unexpanded().shape[axis]) and not any(map(may_be_empty, x.shape)):
            with contextlib.suppress(NeedsStaticSize):
                return _mean_of_stretches(x, axis, axes)
    shape = _reduced_shape(x.shape, axes)
    x, pieces = _pieces(x, axes)
    kept = _reduced_shape(x.shape, pieces)
    x = x.unexpanded()
    while reduced := [axis for axis in x.memory_order() if axis in pieces and x.shape[axis] != 1]:
        groups = _mean_groups(x, reduced)
        means = _mean_in_stages(x.stored(groups))
        x = Tensor.restored(means, groups, _reduced_shape(x.shape, [*groups[-3], *groups[-2]]))
    return x.expand(kept).reshape(shape)


def centered(x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor]:
    """`x` minus its mean, and that mean.

    The second round removes the first mean's rounding error, which is large beside a small spread.
    """
    pieces, reduced = _pieces(x, axes)
    reduced = [axis for axis in reduced if pieces.shape[axis] != 1]
    if reduced and pieces.unexpanded().shape == pieces.shape and not x.is_rigid:
        # Both means can then read their input as it lies.
        groups = _mean_groups(pieces, reduced)
        x = Tensor.restored(pieces.stored(groups), groups, pieces.shape).reshape(x.shape)
    first = mean(x, axes)
    rough = subtract(x, first)
    second = mean(rough, axes)
    return subtract(rough, second), add(first, second)


def mean_square(x: Tensor, axes: Collection[int]) -> Tensor:
    return mean(unary(Op.Square, x), axes)


def total(x: Tensor, axes: Collection[int], exact: bool = False) -> Tensor:
    """The sum. Static axes are padded to a power of two, so that scaling the mean back rounds nothing."""
    for axis in sorted(axes, key=x.memory_order().index):
        x = pad(x, axis, 0, int(may_be_empty(x.shape[axis])))
        size = x.shape[axis]
        if isinstance(size, Varying) and exact:
            ones = add(Tensor.of(nodes.zeros(size)), 1.0).unsqueeze(1)
            x = matmul(x.move_axis(axis, -1), ones).move_axis(-1, axis)
        elif isinstance(size, Varying):
            x = multiply(mean(x, [axis]), length(size))
        else:
            padded = 1 << (size - 1).bit_length()
            x = scaled(mean(pad(x, axis, 0, padded - size), [axis]), padded)
    return x


def exact_mean(x: Tensor, axes: Collection[int]) -> Tensor:
    """XNNPACK's mean multiplies by a rounded reciprocal, so that of 41 ones is not 1."""
    return divide(total(x, axes, exact=True), count(x, axes))


def count(x: Tensor, axes: Collection[int]) -> Tensor:
    """How many elements a reduction over these axes takes in."""
    return functools.reduce(multiply, (length(x.shape[axis]) for axis in axes), as_tensor(1.0))


def greatest(x: Tensor, axes: Collection[int]) -> Tensor:
    for axis in axes:
        shape, core = _reduced_shape(x.shape, [axis]), x.unexpanded()
        size = core.shape[axis]
        if size != 1:
            if isinstance(size, Varying) and largest(size) > _LONGEST_DYNAMIC_WINDOW:
                raise NeedsStaticSize(f"a maximum needs an upper bound of at most {_LONGEST_DYNAMIC_WINDOW}")
            groups = window_groups(core, axis)
            source = core.stored(groups)
            # SAME padding makes one window cover whatever length the axis has at run time.
            window = Pooling(kernel_width=largest(size), stride_width=largest(size))
            flags = SAME_PADDING if isinstance(size, Varying) else 0
            node = nodes.make(Op.MaxPooling2d, source, params=window, flags=flags)
            core = Tensor.restored(node, groups, _reduced_shape(core.shape, [axis]))
        x = core.expand(shape)
    return x


def window_groups(x: Tensor, axis: int) -> list[list[int]]:
    """NHWC, with the axis as the width."""
    order = [other for other in x.memory_order() if x.shape[other] != 1]
    outer, inner = order[: order.index(axis)], order[order.index(axis) + 1 :]
    if x.is_rigid:
        others = [[other] for other in outer + inner]
        if len(others) > 3:
            raise NeedsStaticSize("a maximum over one of more than four axes needs a reshape")
        unused: list[list[int]] = [[]] * (3 - len(others))
        batch, height, channels = unused + others
        return [batch, height, [axis], channels]
    if any(may_be_empty(x.shape[other]) for other in outer + inner):  # Only the batch may be.
        moved = [other for other in inner if may_be_empty(x.shape[other])]
        return [outer + moved, [], [axis], [other for other in inner if other not in moved]]
    # The kernel is vectorized over the last axis only.
    if largest(product(x.shape[other] for other in inner)) < 8:
        outer, inner = [], outer + inner
    return [outer, [], [axis], inner]


def length(size: Size) -> Tensor:
    """A size, as a scalar tensor."""
    if isinstance(size, int):
        return as_tensor(size)
    if may_be_empty(size):
        return subtract(length(size + 1), 1.0)
    ones = add(Tensor.of(nodes.zeros(size)), 1.0).reshape((1, size)).contiguous()
    return Tensor.of(nodes.batch_matmul(ones, ones, transposed=True)).reshape(())


def positions(size: Size) -> Tensor:
    """1, 2, ... up to `size`."""
    if isinstance(size, int):
        return as_tensor(torch.arange(1.0, size + 1))
    if may_be_empty(size):
        return narrow(subtract(positions(size + 1), 1.0), 0, 1, size)
    return running_total(add(Tensor.of(nodes.zeros(size)), 1.0), 0)
