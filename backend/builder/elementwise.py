"""Elementwise arithmetic with broadcasting."""

import math
from collections.abc import Callable

import torch

from xnnlower.backend.builder.alignment import leader, split_alike
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.kinds import Type, Virtual
from xnnlower.backend.ir.sizes import count_varying, example_shape
from xnnlower.serialization.graph import Bounds, Op, Params

Operand = Tensor | float


def as_tensor(operand: Operand | torch.Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return Tensor.of(nodes.constant(operand) if isinstance(operand, torch.Tensor) else nodes.scalar(operand))


def unary(op: Op | Virtual, x: Tensor, params: Params | bool | None = None) -> Tensor:
    return x.over(nodes.unary(op, x.node, params))


def convert(x: Tensor, type: Type) -> Tensor:
    return x.over(nodes.convert(x.node, type))


def clamp(x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
    low, high = torch.tensor([min(low, high), high], dtype=torch.float64).float().tolist()
    return x.over(nodes.unary(Op.Clamp, x.node, bounds=Bounds(low, high)))


def binary(op: Op, left: Operand, right: Operand) -> Tensor:
    a, b = as_tensor(left), as_tensor(right)
    shape = nodes.broadcast_shape(a.shape, b.shape)
    a, b = a.expand(shape), b.expand(shape)
    if all(size == 1 for size in b.node.shape):
        return a.over(nodes.binary(op, a.node, nodes.reshape(b.node, (1,) * a.node.rank)))
    if all(size == 1 for size in a.node.shape):
        return b.over(nodes.binary(op, nodes.reshape(a.node, (1,) * b.node.rank), b.node))
    (a, b), _ = split_alike([a, b])
    cores = [a.unexpanded(), b.unexpanded()]
    core_shape = nodes.broadcast_shape(cores[0].shape, cores[1].shape)
    first = leader(cores)
    if first.shape == core_shape:
        cores = [core if core is first else _filled_to_match(core, first) for core in cores]

    def broadcast_alike(first: int, other: int) -> bool:
        alike = all((core.shape[first] == 1) == (core.shape[other] == 1) for core in cores)
        return alike and count_varying(core_shape) <= 1

    groups = first.grouping((axis for axis, size in enumerate(core_shape) if size != 1), broadcast_alike)
    node = nodes.binary(op, cores[0].stored(groups), cores[1].stored(groups))
    return Tensor.restored(node, groups, core_shape).expand(a.shape).reshape(shape)


def _filled_to_match(small: Tensor, large: Tensor) -> Tensor:
    """Repeat a small operand along a stored axis that it covers only in part, so that the inner loop stays long."""
    shape = list(small.shape)
    for group in large.grouping((axis for axis, size in enumerate(large.shape) if size != 1), lambda *_: True)[-1:]:
        if any(small.shape[axis] != 1 for axis in group) and not count_varying(large.shape[axis] for axis in group):
            shape = [large.shape[axis] if axis in group else size for axis, size in enumerate(shape)]
    return small.expand(shape) if 8 * math.prod(example_shape(shape)) <= large.node.count else small


def _binary(op: Op) -> Callable[[Operand, Operand], Tensor]:
    return lambda left, right: binary(op, left, right)


add = _binary(Op.Add)
subtract = _binary(Op.Subtract)
multiply = _binary(Op.Multiply)
divide = _binary(Op.Div)
minimum = _binary(Op.Minimum)
maximum = _binary(Op.Maximum)


def scaled(x: Operand, factor: float) -> Tensor:
    return as_tensor(x) if factor == 1 else multiply(x, factor)


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else multiply(x, scale)
    return x if shift is None else add(x, shift)


def truncated(x: Tensor) -> Tensor:
    return add(unary(Op.Floor, clamp(x, low=0)), unary(Op.Ceiling, clamp(x, high=0)))


def reciprocal_sqrt(x: Tensor) -> Tensor:
    return unary(Op.ReciprocalSquareRoot, x)
