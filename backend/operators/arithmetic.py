"""Elementwise arithmetic."""

import math

import torch
from torch._ops import OpOverload

from xnnlower.backend.builder import elementwise
from xnnlower.backend.builder.elementwise import (
    Operand,
    add,
    as_tensor,
    binary,
    clamp,
    divide,
    multiply,
    reciprocal_sqrt,
    scaled,
    subtract,
    truncated,
    unary,
)
from xnnlower.backend.builder.logic import is_positive
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.arguments import Result, rounded
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers
from xnnlower.serialization.graph import Op

NATIVE = Trait.NATIVE_HALF | Trait.BROADCASTS
ARITHMETIC = NATIVE | Trait.ON_INTEGERS
ROUNDING = Trait.STEP | Trait.ON_INTEGERS


def _register_unary(target: OpOverload, op: Op, traits: Trait = ARITHMETIC) -> None:
    lowers(target, traits=traits)(lambda x: unary(op, x))


def _register_binary(op: Op, *targets: OpOverload) -> None:
    lowers(*targets, traits=ARITHMETIC)(lambda x, other: binary(op, x, other))


_register_unary(aten.abs.default, Op.Abs)
_register_unary(aten.neg.default, Op.Negate)
_register_unary(aten.ceil.default, Op.Ceiling, NATIVE | ROUNDING)
_register_unary(aten.floor.default, Op.Floor, NATIVE | ROUNDING)
# In float16, Arm's kernels fail on large operands, and x86's root of -0.0 is NaN.
_register_unary(aten.sqrt.default, Op.SquareRoot, Trait.BROADCASTS)
_register_unary(aten.exp.default, Op.Exp, Trait.BROADCASTS)
_register_unary(aten.log.default, Op.Log, Trait.BROADCASTS)
_register_unary(aten.sin.default, Op.Sin, Trait.BROADCASTS)
_register_unary(aten.cos.default, Op.Cos, Trait.BROADCASTS)
_register_unary(aten.tanh.default, Op.Tanh, NATIVE)
_register_unary(aten.sigmoid.default, Op.Sigmoid, NATIVE)

lowers(aten.mul.Tensor, aten.mul.Scalar, traits=ARITHMETIC | Trait.BOOL_RESULT)(lambda x, other: multiply(x, other))
_register_binary(Op.Minimum, aten.minimum.default)
_register_binary(Op.Maximum, aten.maximum.default)

# Not in float16, where Arm takes a divisor's epsilon of 1e-6 for zero.
lowers(aten.div.Tensor, aten.div.Scalar, traits=Trait.BROADCASTS | Trait.EXACT)(lambda x, other: divide(x, other))
lowers(aten.rsqrt.default)(reciprocal_sqrt)
lowers(aten.reciprocal.default, traits=Trait.EXACT)(lambda x: divide(1.0, x))
lowers(aten.log2.default)(lambda x: multiply(unary(Op.Log, x), 1 / math.log(2)))
lowers(aten.log10.default)(lambda x: multiply(unary(Op.Log, x), 1 / math.log(10)))
lowers(aten.sign.default, traits=ROUNDING)(lambda x: subtract(is_positive(x), is_positive(unary(Op.Negate, x))))


def _addend(other: Operand, out: Result) -> Operand:
    """Eager rounds a scalar that it adds, though not one that it multiplies by."""
    return other if isinstance(other, Tensor) else rounded(other, out.dtype)


@lowers(aten.add.Tensor, aten.add.Scalar, traits=ARITHMETIC)
def add_scaled(x: Operand, other: Operand, alpha: float, out: Result) -> Tensor:
    return add(x, scaled(_addend(other, out), alpha))


@lowers(aten.sub.Tensor, aten.sub.Scalar, traits=ARITHMETIC)
def subtract_scaled(x: Operand, other: Operand, alpha: float, out: Result) -> Tensor:
    return subtract(x, scaled(_addend(other, out), alpha))


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, traits=ARITHMETIC)
def subtract_from(x: Operand, other: Operand, alpha: float, out: Result) -> Tensor:
    return subtract(_addend(other, out), scaled(x, alpha))


lowers(aten.trunc.default, traits=ROUNDING)(truncated)


@lowers(aten.round.default, traits=ROUNDING, rises_as=torch.round)
def round_to_even(x: Tensor) -> Tensor:
    # From 2^23 on, floats are whole. So adding that much rounds, and what is larger needs no rounding.
    small = clamp(x, -(2.0**23), 2.0**23)
    offset = clamp(multiply(small, 2.0**30), -(2.0**23), 2.0**23)
    return add(x, subtract(subtract(add(small, offset), offset), small))


_NOT_FLOORED = Constraint(
    "rounding_mode is None or 'trunc'",
    lambda call: call.arguments["rounding_mode"] != "floor",
    "floor division needs an exact remainder, which XNNPACK lacks",
    "Write torch.floor(a / b) if its rounding will do.",
)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, traits=Trait.STEP | Trait.EXACT, constraints=[_NOT_FLOORED])
def divide_rounded(x: Operand, other: Operand, rounding_mode: str | None) -> Tensor:
    return truncated(divide(x, other)) if rounding_mode else divide(x, other)


@lowers(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    # Log is accurate only absolutely. One Newton step on tanh(y / 2) = x / (2 + x) recovers a small result's digits.
    small = clamp(x, -0.5, 1)
    estimate = unary(Op.Tanh, multiply(unary(Op.Log, add(small, 1.0)), 0.5))
    error = subtract(divide(small, add(small, 2.0)), estimate)
    return add(unary(Op.Log, add(x, 1.0)), multiply(error, 2.0))


@lowers(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    return multiply(unary(Op.Tanh, multiply(x, 0.5)), add(unary(Op.Exp, x), 1.0))


@lowers(aten.clamp.default, aten.clamp.Tensor, traits=ARITHMETIC | Trait.FRESH)
def clamp_between(x: Tensor, min: Operand | None, max: Operand | None) -> Tensor:
    for bound, limit, side in ((min, elementwise.maximum, "low"), (max, elementwise.minimum, "high")):
        if isinstance(bound, Tensor):
            x = limit(x, bound)
        elif bound is not None:
            x = add(x, bound) if math.isnan(bound) else clamp(x, **{side: bound})
    return x


_MODERATE_EXPONENT = Constraint(
    "the exponent is at most 64 in size",
    lambda call: abs(call.arguments["exponent"]) <= 64,
    "the exponent is too large",
)


@lowers(
    aten.pow.Tensor_Scalar,
    constraints=[_MODERATE_EXPONENT],
    exact_if=lambda call: call.arguments["exponent"] in range(-64, 65),
)
def power(x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return divide(1.0, power(x, -exponent))
    if exponent in (0, 1):
        return x if exponent else as_tensor(1.0).expand(x.shape)
    if exponent % 1 == 0.5:
        root = unary(Op.SquareRoot, x)
        return root if exponent < 1 else multiply(power(x, exponent - 0.5), root)
    if exponent % 1:
        return unary(Op.Exp, multiply(unary(Op.Log, x), exponent))
    even = power(unary(Op.Square, x), exponent // 2)
    return multiply(even, x) if exponent % 2 else even


_POSITIVE_BASE = Constraint(
    "the base is positive", lambda call: 0 < call.arguments["x"] < math.inf, "the base is not positive"
)


@lowers(aten.pow.Scalar, constraints=[_POSITIVE_BASE])
def exponential(x: float, exponent: Tensor) -> Tensor:
    return as_tensor(1.0).expand(exponent.shape) if x == 1 else unary(Op.Exp, multiply(exponent, math.log(x)))
