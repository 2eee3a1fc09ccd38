"""Single nodes, on stored shapes. Their result shapes follow from XNNPACK's own rules."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from xnnlower.backend.errors import NeedsStaticSize, Unsupported
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Type, Virtual
from xnnlower.backend.ir.sizes import (
    Shape,
    Size,
    Varying,
    always,
    count_varying,
    example,
    largest,
    may_be_empty,
    pointwise,
    replaced,
    squeezed,
)
from xnnlower.backend.ir.weights import Weights
from xnnlower.serialization import graph as wire
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import CONCATENATE_BY_COUNT, MAX_RANK, TO_THE_END, Op
from xnnlower.serialization.shapes import output_shape

_WINDOWED = frozenset({*wire.CONVOLUTIONS, *wire.POOLINGS, Op.StaticResizeBilinear2D})


def make(op: Op, *inputs: Node, params: wire.Params | None = None, flags: int = 0) -> Node:
    """A node of its first input's type."""
    if op in _WINDOWED and may_be_empty(batch := inputs[0].shape[0]):
        # For an empty batch, XNNPACK leaves the result's height and width unset. So there is always one image.
        return narrow(make(op, pad_axis(inputs[0], 0, 1, 0), *inputs[1:], params=params, flags=flags), 0, 1, batch)
    shape = _shape(wire.Node(op, (), (), params, flags), [source.shape for source in inputs])
    return Node(op, inputs, within_rank(shape), params, flags, type=inputs[0].type)


def _shape(node: Any, operands: Sequence[Any]) -> Shape:
    try:
        return output_shape(node, operands)
    except FormatError as error:
        if any(map(count_varying, operands)):
            raise NeedsStaticSize("the operands' dynamic sizes are not known to be equal") from error
        raise


def has_true_shape(node: Node) -> bool:
    """Whether XNNPACK gives the node the shape that it claims, at every size."""
    if node.op is Op.StaticReshape:
        # Its sizes are the model's own, which may rest on a guard such as height * width == 12.
        return node.count == node.source.count
    operands = [source.shape for source in node.inputs]
    if isinstance(node.op, Virtual) or (shape := _shape(node, operands)) == node.shape:
        return True
    # A symbol's bounds may be wider than the model allows, so that an operand is empty there.
    others = [size for operand in operands for size in operand if isinstance(size, Varying)]
    differences = (abs(size - claimed) for size, claimed in zip(shape, node.shape, strict=True))
    return all(always(_is_at_least, 0, 0 - difference, *others) for difference in differences)


def shrinks_to_nothing(fresh: Collection[Node], whole: Iterable[Shape]) -> bool:
    """Whether a node runs out of elements at some size at which these shapes have some, or at which it must not.

    A slice may just be empty.
    """
    if any(may_be_empty(size) for node in fresh for size in _needing_elements(node)):
        return True
    least = {
        (size, int(node.op is not Op.StaticSlice)) for node in fresh for size in node.shape if isinstance(size, Varying)
    }
    others = {size for shape in whole for size in shape if isinstance(size, Varying) and size.smallest < 1}
    return not all(size.smallest >= n or always(_is_at_least, n, size, *others) for size, n in least)


def _needing_elements(node: Node) -> Shape:
    """The sizes at which XNNPACK refuses the node, or crashes, if they are zero."""
    match node.op:
        case Op.Softmax:
            return node.shape[-1:]
        case Op.BatchMatrixMultiply:
            return node.inputs[0].shape + node.inputs[1].shape
        case Op.GlobalAvgPooling2d:
            return node.source.shape[-3:-1]
        case op if op in _WINDOWED or op is Virtual.FIRST_GREATEST:
            return node.source.shape
    return ()


def _is_at_least(least: int, size: int, *others: int) -> bool:
    return size >= least or any(other < 1 for other in others)


def constant(weights: Weights | torch.Tensor, type: Type = FLOAT) -> Node:
    weights = weights if isinstance(weights, Weights) else Weights(weights)
    return Node(Virtual.CONSTANT, (), tuple(weights.values.shape), weights, type=type)


def unread(shape: Shape, read: Callable[[], Weights]) -> Node:
    return Node(Virtual.UNREAD, (), shape, read)


def scalar(value: float, rank: int = 0) -> Node:
    # Through float64, so that a value beyond float32's range becomes infinite, as it does in eager.
    return constant(torch.full((1,) * rank, float(value), dtype=torch.float64).float())


def zeros(size: Size) -> Node:
    return Node(Virtual.ZEROS, (), (size,)) if isinstance(size, Varying) else constant(torch.zeros(size))


def zeros_along(source: Node, axis: int) -> Node:
    """As many as the axis has elements."""
    size = source.shape[axis]
    for other in range(source.rank):
        source = source if other == axis else narrow(source, other, 0, 1)
    # Padding, unlike multiplying by zero, is clean whatever the values are.
    column = reshape(convert(source, FLOAT), (1, size))
    return reshape(narrow(pad_axis(column, 0, 1, 0), 0, 0, 1), (size,))


def unary(op: Op | Virtual, source: Node, params: Any = None, bounds: wire.Bounds | None = None) -> Node:
    return Node(op, (source,), source.shape, params, bounds=bounds, type=source.type)


def convert(source: Node, type: Type) -> Node:
    return source if source.type == type else Node(Op.Convert, (source,), source.shape, type=type)


def broadcast_shape(*shapes: Shape) -> Shape:
    return functools.reduce(lambda *pair: _shape(wire.Node(Op.Add, (), ()), pair), shapes)


def binary(op: Op, left: Node, right: Node) -> Node:
    return make(op, left, right)


def with_scalar(op: Op, source: Node, value: float) -> Node:
    return binary(op, source, scalar(value))


def within_rank(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise Unsupported(f"it needs more than {MAX_RANK} axes", "Merge neighbouring axes with reshape.")
    return shape


def can_reshape(old: Shape, new: Shape) -> bool:
    if count_varying(new) <= 1:
        return True
    # A reshape node can infer only one size. Axes of size 1 can still come and go by other means, but they go two at a
    # time, through a mean, so there must be room for two beside the real axes.
    return squeezed(old) == squeezed(new) and (len(old) <= len(new) or len(squeezed(old)) <= MAX_RANK - 2)


def check_reshape(old: Shape, new: Shape) -> None:
    if not can_reshape(old, new):
        raise NeedsStaticSize("it needs a reshape whose result has more than one dynamic axis")


def reshape(source: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(shape)
    if shape == source.shape:
        return source
    check_reshape(source.shape, shape)
    if source.is_constant and count_varying(shape):
        raise NeedsStaticSize("it has a constant operand along a dynamic axis")
    return Node(Op.StaticReshape, (source,), shape, type=source.type)


def transpose(source: Node, perm: Sequence[int]) -> Node:
    if list(perm) == sorted(perm):
        return source
    return make(Op.StaticTranspose, source, params=wire.Transpose(tuple(perm)))


def narrow(source: Node, axis: int, start: Size, length: Size) -> Node:
    size = source.shape[axis]
    if length == size:
        return source
    limit = TO_THE_END if isinstance(size, Varying) and length == size - start else largest(length)
    if isinstance(start, int):
        # Offset 0 with size 0 is the whole axis.
        offsets = tuple(start if i == axis else 0 for i in range(source.rank))
        sizes = tuple(limit if i == axis else 0 for i in range(source.rank))
        node = make(Op.StaticSlice, source, params=wire.Slice(offsets, sizes))
        if node.shape[axis] == length:
            return node
    dropped = size - start - length
    if not (isinstance(size, Varying) and isinstance(dropped, int) and _can_count_from_end(source, start, length)):
        raise NeedsStaticSize("a slice's bounds depend on a dynamic size")
    return Node(Virtual.FROM_END, (source,), replaced(source.shape, axis, length), (axis, dropped), type=source.type)


def _can_count_from_end(source: Node, start: Size, length: Size) -> bool:
    """With several dynamic axes it takes a filter, which keeps no fixed length, and whose channels are static."""
    dynamic = count_varying(source.shape)
    if dynamic == 1:
        # A symbol's bounds may be wider than the model allows, so that the stretch is not there at every size.
        is_there = always(operator.ge, start, 0) and always(operator.ge, length, 0)
        return is_there and (isinstance(start, int) or isinstance(length, int))
    fits = len(squeezed(source.shape)) <= 4 and dynamic <= 3
    return isinstance(start, int) and fits and not any(map(may_be_empty, source.shape))


def corner(source: Node) -> Node:
    """Its first element, in float32, or zero if it has none."""
    source = source if source.rank else reshape(source, (1,))
    ones, zeros = (1,) * source.rank, (0,) * source.rank
    shape = tuple(pointwise(min, size, 1) if may_be_empty(size) else 1 for size in source.shape)
    first = convert(Node(Op.StaticSlice, (source,), shape, wire.Slice(zeros, ones), type=source.type), FLOAT)
    return first if shape == ones else corner(pad(first, zeros, ones))


def pad(source: Node, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Node:
    if not any(before) and not any(after):
        return source
    return make(Op.StaticConstantPad, source, params=wire.Pad(tuple(before), tuple(after), value))


def pad_axis(source: Node, axis: int, before: int, after: int, value: float = 0.0) -> Node:
    on_axis = [int(i == axis) for i in range(source.rank)]
    return pad(source, [before * flag for flag in on_axis], [after * flag for flag in on_axis], value)


def window(source: Node, axis: int, start: int, length: int) -> Node:
    """`length` elements from `start`, with zeros where they lie outside the axis."""
    size = example(source.shape[axis])
    first, end = max(start, 0), min(start + length, size)
    if first >= end:
        padded = pad_axis(source, axis, max(-start, 0), max(start + length - size, 0))
        return narrow(padded, axis, first, length)
    return pad_axis(narrow(source, axis, first, end - first), axis, first - start, start + length - end)


def concatenate(sources: Sequence[Node], axis: int) -> Node:
    """Any number of inputs, as a tree of nodes. Lists that begin alike share their first nodes."""
    most = max(CONCATENATE_BY_COUNT)
    if len(sources) > most:
        return concatenate([concatenate(sources[i : i + most], axis) for i in range(0, len(sources), most)], axis)
    if len(sources) == 1:
        return sources[0]
    return make(CONCATENATE_BY_COUNT[len(sources)], *sources, params=wire.Concatenate(axis))


def mean(source: Node, keep_dims: bool = True) -> Node:
    """The mean over the two axes before the last."""
    return make(Op.GlobalAvgPooling2d, source, flags=wire.KEEP_DIMS if keep_dims else 0)


def fully_connected(source: Node, filter: Node) -> Node:
    return make(Op.FullyConnected, source, filter)


def batch_matmul(left: Node, right: Node, transposed: bool = False) -> Node:
    return make(Op.BatchMatrixMultiply, left, right, flags=wire.TRANSPOSE_WEIGHTS if transposed else 0)
