"""Single nodes, on stored shapes. Each function works out its node's result shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from xnnlower.backend.errors import NeedsStaticSize, Unsupported
from xnnlower.backend.ir.graph import FLOAT, Node, Type, Virtual
from xnnlower.backend.ir.sizes import Shape, Size, Varying, count_varying, largest, pointwise, replaced, squeezed
from xnnlower.backend.ir.weights import Weights
from xnnlower.serialization import graph as wire
from xnnlower.serialization.graph import CONCATENATE_BY_COUNT, MAX_RANK, TO_THE_END, Op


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


def unary(op: Op | Virtual, source: Node, params: wire.Params | None = None, bounds: wire.Bounds | None = None) -> Node:
    return Node(op, (source,), source.shape, params, bounds=bounds, type=source.type)


def convert(source: Node, type: Type) -> Node:
    return source if source.type == type else Node(Op.Convert, (source,), source.shape, type=type)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    if any(len(choices) > 1 for choices in sizes):
        raise NeedsStaticSize("the operands' dynamic sizes are not known to be equal")
    return tuple(choices.pop() for choices in sizes)


def binary(op: Op, left: Node, right: Node) -> Node:
    return Node(op, (left, right), within_rank(broadcast_shape(left.shape, right.shape)), type=left.type)


def within_rank(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise Unsupported(f"it needs more than {MAX_RANK} axes", "Merge neighbouring axes with reshape.")
    return shape


def can_reshape(old: Shape, new: Shape) -> bool:
    if count_varying(new) <= 1:
        return True
    # An axis of size 1 is dropped together with a second one, which must fit beside it.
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
    shape = tuple(source.shape[axis] for axis in perm)
    return Node(Op.StaticTranspose, (source,), shape, wire.Transpose(tuple(perm)), type=source.type)


def narrow(source: Node, axis: int, start: Size, length: Size) -> Node:
    size = source.shape[axis]
    if length == size:
        return source
    limit = TO_THE_END if isinstance(size, Varying) and length == size - start else largest(length)
    if isinstance(start, Varying) or pointwise(min, size - start, limit) != length:
        raise NeedsStaticSize("a slice's bounds depend on a dynamic size")
    # Offset 0 with size 0 is the whole axis.
    offsets = tuple(start if i == axis else 0 for i in range(source.rank))
    sizes = tuple(limit if i == axis else 0 for i in range(source.rank))
    shape = replaced(source.shape, axis, length)
    return Node(Op.StaticSlice, (source,), shape, wire.Slice(offsets, sizes), type=source.type)


def pad(source: Node, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Node:
    if not any(before) and not any(after):
        return source
    shape = tuple(size + b + a for size, b, a in zip(source.shape, before, after, strict=True))
    return Node(Op.StaticConstantPad, (source,), shape, wire.Pad(tuple(before), tuple(after), value), type=source.type)


def pad_axis(source: Node, axis: int, before: int, after: int, value: float = 0.0) -> Node:
    on_axis = [int(i == axis) for i in range(source.rank)]
    return pad(source, [before * flag for flag in on_axis], [after * flag for flag in on_axis], value)


def concatenate(sources: Sequence[Node], axis: int) -> Node:
    """Any number of inputs, as a tree of nodes. Lists that begin alike share their first nodes."""
    most = max(CONCATENATE_BY_COUNT)
    if len(sources) > most:
        return concatenate([concatenate(sources[i : i + most], axis) for i in range(0, len(sources), most)], axis)
    first = sources[0]
    if len(sources) == 1:
        return first
    shape = replaced(first.shape, axis, sum(source.shape[axis] for source in sources))
    return Node(CONCATENATE_BY_COUNT[len(sources)], tuple(sources), shape, wire.Concatenate(axis), type=first.type)


def mean(source: Node, keep_dims: bool = True) -> Node:
    """The mean over the two axes before the last."""
    shape = (*source.shape[:-3], *((1, 1) if keep_dims else ()), source.shape[-1])
    return Node(Op.GlobalAvgPooling2d, (source,), shape, flags=wire.KEEP_DIMS if keep_dims else 0, type=source.type)


def fully_connected(source: Node, filter: Node) -> Node:
    return Node(Op.FullyConnected, (source, filter), (*source.shape[:-1], filter.shape[0]))


def batch_matmul(left: Node, right: Node, transposed: bool = False) -> Node:
    columns = right.shape[-2 if transposed else -1]
    shape = within_rank((*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], columns))
    return Node(Op.BatchMatrixMultiply, (left, right), shape, flags=wire.TRANSPOSE_WEIGHTS if transposed else 0)
