"""Comparisons, boolean logic and `where`."""

from collections.abc import Callable, Sequence

import torch
from torch._ops import OpOverload

from xnnlower.backend.builder.elementwise import Operand, maximum, minimum, subtract, unary
from xnnlower.backend.builder.logic import difference, is_nonzero, is_positive, negation, select
from xnnlower.backend.builder.reductions import mean
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.arguments import Result, axes_of
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of
from xnnlower.serialization.graph import Op

LOGIC = Trait.BOOL_RESULT | Trait.BROADCASTS

_NOT_A_NAN_TEST = Constraint(
    "the operands differ",
    lambda call: call.arguments["x"] is not call.arguments["other"],
    "comparing a tensor with itself tests for NaN, which XNNPACK cannot do",
)


def _register_comparison(targets: Sequence[OpOverload], from_difference: Callable[[Tensor], Tensor]) -> None:
    @lowers(*targets, traits=LOGIC, constraints=[_NOT_A_NAN_TEST])
    def compare(x: Tensor, other: Operand, dtypes: dict[str, torch.dtype]) -> Tensor:
        if not isinstance(other, Tensor) and dtypes["x"].is_floating_point:
            # Eager rounds a scalar to the tensor's type before it compares.
            other = torch.tensor(float(other), dtype=torch.float64).to(dtypes["x"]).item()
        return from_difference(difference(x, other))


def _is_negative(x: Tensor) -> Tensor:
    return is_positive(unary(Op.Negate, x))


_register_comparison([aten.gt.Tensor, aten.gt.Scalar], is_positive)
_register_comparison([aten.lt.Tensor, aten.lt.Scalar], _is_negative)
_register_comparison([aten.ge.Tensor, aten.ge.Scalar], lambda d: negation(_is_negative(d)))
_register_comparison([aten.le.Tensor, aten.le.Scalar], lambda d: negation(is_positive(d)))
_register_comparison([aten.ne.Tensor, aten.ne.Scalar], is_nonzero)
_register_comparison([aten.eq.Tensor, aten.eq.Scalar], lambda d: negation(is_nonzero(d)))

_BOOL_OPERANDS = Constraint(
    "the operands are bool",
    lambda call: all(value_of(source).dtype == torch.bool for source in call.node.all_input_nodes),
    "an operand is not bool",
    "Compare it with zero first.",
)


def _register_logic(targets: Sequence[OpOverload], visitor: Callable[..., Tensor]) -> None:
    lowers(*targets, traits=LOGIC, constraints=[_BOOL_OPERANDS])(visitor)


_register_logic([aten.logical_not.default, aten.bitwise_not.default], lambda x: negation(x))
_register_logic([aten.logical_and.default, aten.bitwise_and.Tensor], lambda x, other: minimum(x, other))
_register_logic([aten.logical_or.default, aten.bitwise_or.Tensor], lambda x, other: maximum(x, other))
_register_logic([aten.logical_xor.default, aten.bitwise_xor.Tensor], lambda x, other: unary(Op.Abs, subtract(x, other)))


@lowers(aten.any.default, aten.any.dim, aten.any.dims, traits=LOGIC, ignored=["keepdim"])
def any_true(x: Tensor, out: Result, dtypes: dict[str, torch.dtype], dim: int | list[int] | None = None) -> Tensor:
    truth = x if dtypes["x"] == torch.bool else is_nonzero(x)
    return is_positive(mean(truth, [] if dim == [] else axes_of(x, dim))).reshape(out.shape)


lowers(aten.where.self, traits=LOGIC)(lambda condition, x, other: select(condition, x, other))
