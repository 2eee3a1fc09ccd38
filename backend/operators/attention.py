"""Scaled dot-product attention."""

import math

import torch

from xnnlower.backend.builder.elementwise import add, clamp, maximum, multiply, subtract
from xnnlower.backend.builder.logic import is_positive, negated_where
from xnnlower.backend.builder.movement import repeat_each, static
from xnnlower.backend.builder.products import matmul, softmax
from xnnlower.backend.builder.reductions import mean, positions
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.facts import FLOAT_MAX
from xnnlower.backend.operators.registry import Trait, aten, lowers


@lowers(aten.scaled_dot_product_attention.default, traits=Trait.PRESERVED | Trait.NOISY, limits="dropout_p is 0")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dtypes: dict[str, torch.dtype],
) -> Tensor:
    if enable_gqa:
        key, value = (repeat_each(x, x.rank - 3, static(query.shape[-3] // x.shape[-3], "heads")) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1], "the attention's scale"))
    scores = matmul(multiply(query, scale), key.move_axis(-1, -2))
    row_is_open = None
    if is_causal:
        ahead = subtract(positions(key.shape[-2]), positions(query.shape[-2]).unsqueeze(1))
        scores = add(scores, multiply(clamp(ahead, 0, 1), -FLOAT_MAX))
    if attn_mask is not None:
        bias, row_is_open = _prepared(attn_mask, dtypes["attn_mask"])
        scores = add(scores, bias)
    result = matmul(softmax(scores, scores.rank - 1), value)
    return result if row_is_open is None else multiply(result, row_is_open)


def _prepared(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A bias that leaves no row wholly -inf, and 0 or 1 for each row: eager gives zeros for a row with no key.

    These nodes depend on the mask alone, so layers that share a mask share them.
    """
    mask = mask if mask.rank else mask.unsqueeze(0)
    if dtype != torch.bool:
        return _without_closed_rows(mask)
    row_is_open = is_positive(mean(mask, [mask.rank - 1]))
    return negated_where(subtract(row_is_open, mask), math.inf), row_is_open


def _without_closed_rows(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The scores with zeros for each row that is wholly -inf, and 1 for each row that is not."""
    is_open = clamp(add(multiply(scores, 0.5), FLOAT_MAX), 0, 1)
    row_is_open = is_positive(mean(is_open, [scores.rank - 1]))
    return maximum(scores, negated_where(row_is_open, math.inf)), row_is_open
