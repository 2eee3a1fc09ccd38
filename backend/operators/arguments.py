"""Small normalizations that several families of operators share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import Shape


class Result(NamedTuple):
    """What the node computes: the `out` parameter of a visitor. With several results, the first."""

    shape: Shape
    dtype: torch.dtype


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """Reduced axes: None and the empty list mean all, and a scalar has none."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted({axis % x.rank for axis in dims}) if dims and x.rank else list(range(x.rank))


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector shaped to meet axis 1 of `x`."""
    return vector.reshape((*vector.shape, *(1,) * (x.rank - 2)))


def rounded(scalar: float, dtype: torch.dtype) -> float:
    """The scalar as a tensor of this type would hold it."""
    return float(torch.tensor(float(scalar), dtype=torch.float64).to(dtype))
