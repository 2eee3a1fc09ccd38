"""Attention for one input at a time, through transformers' interfaces."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

_NAME = "xnnlower_one_input"


@dataclasses.dataclass(frozen=True)
class Unprojected:
    """Stands for keys or values that are a linear function of `states`, and that are never computed.

    A query goes back through the keys' weights, and the weighted mean of the states goes through the values' layer.
    So all heads of all layers read one small tensor, where their keys and values would not fit in any cache.
    """

    states: torch.Tensor  # [1, positions, width]
    layer: nn.Module  # For keys it has the transposed weights, and no bias, which would shift all scores alike.


def can_use_own_attention(model: Any) -> bool:
    return model.config._attn_implementation in ("sdpa", _NAME)


def use_own_attention(model: Any) -> None:
    if can_use_own_attention(model):
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, _mask)
        model.set_attn_implementation(_NAME)


def _mask(**arguments: Any) -> torch.Tensor | None:
    """One input needs no padding. Yet in a trace, transformers would build a mask that hides nothing, and apply it."""
    sees_all = arguments["mask_function"] is masking_utils.bidirectional_mask_function
    return None if sees_all and arguments.get("attention_mask") is None else masking_utils.sdpa_mask(**arguments)


def _attention(module: nn.Module, query: torch.Tensor, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    if not isinstance(key, Unprojected):
        return AttentionInterface()["sdpa"](module, query, key, value, *rest, **options)
    _, heads, _, width = query.shape
    # A row for each head, with zeros in the others' channels, lets one plain linear layer serve them all.
    own_channels = torch.eye(heads).repeat_interleave(width, 1)
    queries = key.layer(query.reshape(1, 1, -1) * (own_channels * (options.get("scaling") or width**-0.5)))
    mixed = value.layer((queries @ key.states.mT).softmax(-1) @ value.states)
    return (mixed * own_channels).sum(1).view(1, 1, heads, width), None
