"""Comparisons and selection, which XNNPACK lacks. Inside a delegate, a bool is the float 0 or 1."""

import math

from xnnlower.backend.builder.elementwise import Operand, binary, clamp, multiply, subtract, unary
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.facts import FLOAT_MAX
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.serialization.graph import Op


def is_positive(x: Tensor, if_nan: bool = False) -> Tensor:
    return unary(Virtual.SETTLE, unary(Op.Ceiling, clamp(x, 0, 1)), if_nan)


def is_nonzero(x: Tensor) -> Tensor:
    return is_positive(unary(Op.Abs, x), if_nan=True)


def is_nan(x: Tensor) -> Tensor:
    return unary(Virtual.SETTLE, clamp(x, 0, 0), True)


def negation(condition: Tensor) -> Tensor:
    return subtract(1.0, condition)


def difference(left: Tensor, right: Operand) -> Tensor:
    """A tensor with the sign of `left - right`, which is zero where both are the same infinity.

    Of two tensors it is half the difference.
    """
    if isinstance(right, Tensor):
        # Halved, the largest floats stay apart from the infinities, and equal infinities cancel.
        return subtract(_finite(left), _finite(right))
    return subtract(_finite(left), math.copysign(FLOAT_MAX, right)) if math.isinf(right) else subtract(left, right)


def _finite(x: Tensor) -> Tensor:
    return clamp(multiply(x, 0.5), -FLOAT_MAX, FLOAT_MAX)


def select(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """Exact for every value, NaN included, since the other branch never meets any arithmetic."""
    return subtract(subtract(0.0, negated_where(negation(condition), if_false)), negated_where(condition, if_true))


def negated_where(condition: Tensor, x: Operand) -> Tensor:
    """`-x` where the condition holds, and else 0. PReLU multiplies -1 by its slope, but passes +0 whatever that is."""
    return binary(Op.PReLU, subtract(0.0, condition), x)
