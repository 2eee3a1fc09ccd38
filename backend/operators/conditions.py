"""Comparisons, boolean logic and `where`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from xnnlower.backend.builder.elementwise import Operand, add, maximum, minimum, multiply, subtract, unary
from xnnlower.backend.builder.logic import difference, is_nan, is_nonzero, is_positive, negation, select
from xnnlower.backend.builder.reductions import mean
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.facts import FLOAT_MAX
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import evaluate
from xnnlower.backend.ir.weights import Weights
from xnnlower.backend.operators.arguments import Result, axes_of, rounded
from xnnlower.backend.operators.casts import cast
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of
from xnnlower.serialization.graph import Op

LOGIC = Trait.BOOL_RESULT | Trait.BROADCASTS


def _register_comparison(targets: Sequence[OpOverload], from_difference: Callable[[Tensor], Tensor]) -> None:
    @lowers(*targets, traits=LOGIC)
    def compare(x: Tensor, other: Operand, dtypes: dict[str, torch.dtype]) -> Tensor:
        # Eager brings both sides to one type before it compares.
        common = torch.result_type(_blank(x, dtypes["x"]), _blank(other, dtypes.get("other")))
        if common == torch.float64:
            assert isinstance(other, Tensor)
            lost = subtract(_lost_digits(x, dtypes["x"]), _lost_digits(other, dtypes["other"]))
            return from_difference(add(difference(x, other), multiply(lost, 0.5)))
        if common.is_floating_point:
            x = x if dtypes["x"] == common else cast(x, common)
            if dtypes.get("other") != common:
                other = cast(other, common) if isinstance(other, Tensor) else rounded(other, common)
        elif common.itemsize == 1 and not (_fits(x, dtypes["x"], common) and _fits(other, dtypes.get("other"), common)):
            raise Unsupported(f"eager would wrap an operand around to {common}", "Cast the bytes to int32 first.")
        return from_difference(difference(x, other))


def _fits(operand: Operand, dtype: torch.dtype | None, common: torch.dtype) -> bool:
    if isinstance(operand, Tensor) or common == torch.bool:
        return dtype in (common, torch.bool, None)
    return torch.iinfo(common).min <= operand <= torch.iinfo(common).max


def _blank(operand: Operand, dtype: torch.dtype | None) -> Any:
    return torch.empty((0,) * operand.rank, dtype=dtype) if isinstance(operand, Tensor) else operand


def _lost_digits(x: Tensor, dtype: torch.dtype) -> Operand:
    """What a float64 constant loses as float32. It decides where the two sides are otherwise equal."""

    def read() -> Weights:
        values = evaluate(x.node).values
        return Weights((values - values.float()).nan_to_num(0, 0, 0).float())

    return x.over(nodes.unread(x.node.shape, read)) if dtype == torch.float64 else 0.0


def _is_negative(x: Tensor, if_nan: bool = False) -> Tensor:
    return is_positive(unary(Op.Negate, x), if_nan)


_register_comparison([aten.gt.Tensor, aten.gt.Scalar], is_positive)
_register_comparison([aten.lt.Tensor, aten.lt.Scalar], _is_negative)
_register_comparison([aten.ge.Tensor, aten.ge.Scalar], lambda d: negation(_is_negative(d, if_nan=True)))
_register_comparison([aten.le.Tensor, aten.le.Scalar], lambda d: negation(is_positive(d, if_nan=True)))
_register_comparison([aten.ne.Tensor, aten.ne.Scalar], is_nonzero)
_register_comparison([aten.eq.Tensor, aten.eq.Scalar], lambda d: negation(is_nonzero(d)))
lowers(aten.isnan.default, traits=LOGIC)(is_nan)
lowers(aten.isinf.default, traits=LOGIC)(lambda x: is_positive(subtract(unary(Op.Abs, x), FLOAT_MAX)))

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


lowers(aten.where.self, traits=LOGIC | Trait.SELECTS | Trait.FRESH)(
    lambda condition, x, other: select(condition, x, other)
)
