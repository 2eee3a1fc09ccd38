"""Comparisons and selection, which XNNPACK lacks. Inside a delegate, a bool is the float 0 or 1."""

from __future__ import annotations

import math

from xnnlower.backend.builder.elementwise import (
    FLOAT_MAX,
    Operand,
    clamp,
    maximum,
    minimum,
    multiply,
    subtract,
    unary,
)
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.serialization.graph import Op


def is_positive(x: Tensor) -> Tensor:
    return unary(Op.Ceiling, clamp(x, 0, 1))


def is_nonzero(x: Tensor) -> Tensor:
    return is_positive(unary(Op.Abs, x))


def negation(condition: Tensor) -> Tensor:
    return subtract(1.0, condition)


def difference(left: Tensor, right: Operand) -> Tensor:
    """A tensor with the sign of `left - right`, which is zero where both are the same infinity."""
    if isinstance(right, Tensor):
        # Halved, the largest floats stay apart from the infinities, and equal infinities cancel.
        return subtract(_finite(left), _finite(right))
    return subtract(_finite(left), math.copysign(FLOAT_MAX, right)) if math.isinf(right) else subtract(left, right)


def _finite(x: Tensor) -> Tensor:
    return clamp(multiply(x, 0.5), -FLOAT_MAX, FLOAT_MAX)


def select(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """Exact for every value but NaN. Multiplying by the condition would turn an infinity into NaN."""
    gate = multiply(subtract(condition, 0.5), math.inf)
    return maximum(minimum(if_true, gate), minimum(if_false, unary(Op.Negate, gate)))
