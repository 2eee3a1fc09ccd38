"""Means, sums, extremes and variances."""

import torch

from xnnlower.backend.builder import reductions
from xnnlower.backend.builder.elementwise import clamp, divide, multiply, subtract, unary
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.arguments import Result, axes_of
from xnnlower.backend.operators.casts import cast
from xnnlower.backend.operators.registry import Trait, aten, lowers
from xnnlower.serialization.graph import Op

Dims = int | list[int] | None
_BOUNDED = "a reduced dynamic axis has an upper bound of at most 65,536"


def _operand(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return cast(x, dtype) if dtype and dtype.is_floating_point else x


@lowers(aten.mean.default, aten.mean.dim, traits=Trait.READS_INTEGERS | Trait.EXACT, ignored=["keepdim"])
def mean(x: Tensor, dtype: torch.dtype | None, out: Result, exact: bool, dim: Dims = None) -> Tensor:
    return (reductions.exact_mean if exact else reductions.mean)(_operand(x, dtype), axes_of(x, dim)).reshape(out.shape)


@lowers(aten.sum.dim_IntList, traits=Trait.READS_INTEGERS | Trait.ON_INTEGERS, ignored=["keepdim"])
def total(x: Tensor, dim: Dims, dtype: torch.dtype | None, out: Result, exact: bool) -> Tensor:
    return reductions.total(_operand(x, dtype), axes_of(x, dim), exact).reshape(out.shape)


@lowers(
    aten.amax.default, aten.max.default, traits=Trait.NATIVE_HALF | Trait.SELECTS, ignored=["keepdim"], limits=_BOUNDED
)
def greatest(x: Tensor, out: Result, dim: Dims = None) -> Tensor:
    return reductions.greatest(x, axes_of(x, dim)).reshape(out.shape)


@lowers(
    aten.amin.default, aten.min.default, traits=Trait.NATIVE_HALF | Trait.SELECTS, ignored=["keepdim"], limits=_BOUNDED
)
def least(x: Tensor, out: Result, dim: Dims = None) -> Tensor:
    return unary(Op.Negate, greatest(unary(Op.Negate, x), out, dim))


@lowers(aten.var_mean.correction, ignored=["keepdim"])
def variance_and_mean(x: Tensor, dim: Dims, correction: float | None, out: Result) -> list[Tensor]:
    axes = axes_of(x, dim)
    deviations, center = reductions.centered(x, axes)
    spread = reductions.mean_square(deviations, axes)
    if correction != 0:
        count = reductions.count(x, axes)
        spread = multiply(spread, divide(count, clamp(subtract(count, 1 if correction is None else correction), low=0)))
    return [spread.reshape(out.shape), center.reshape(out.shape)]


@lowers(aten.var.correction, ignored=["keepdim"])
def variance(x: Tensor, dim: Dims, correction: float | None, out: Result) -> Tensor:
    return variance_and_mean(x, dim, correction, out)[0]
