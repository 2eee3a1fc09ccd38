"""Takes the place of a model's attention, through transformers' interfaces, so that a trace has one node for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from xnnlower.hub.decoders.opaque import opaque
from xnnlower.support.errors import ToolError


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int,
    cap: float,
    sinks: torch.Tensor | None,
    together: Sequence[int] | None = None,
) -> torch.Tensor:
    """Each query sees the `window` keys up to its own, or all of them for 0.

    The operands and the result are [1, heads, positions, width]. Scores are bent to stay below a `cap` that is not 0.
    `sinks` has one more score for each head, whose value is zero. The positions `together`, an image's, also see
    those of them that come later.
    """
    positions = torch.arange(key.shape[2])
    visible = _band(positions[:, None], positions, window)
    if together:
        block = slice(together[0], together[-1] + 1)
        visible[block, block] |= positions[block, None] < positions[block]
    if not cap and sinks is None:
        return functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1) @ value
    return torch.cat([sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1), scores], -1).softmax(-1)[..., 1:] @ value


def _band(queries: torch.Tensor, keys: torch.Tensor, window: int) -> torch.Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


_opaque_attend = opaque(attend, lambda query, key, value, *_: (*query.shape[:-1], value.shape[-1]))


@dataclasses.dataclass(frozen=True)
class _Mask:
    """Stands for the mask that transformers would build."""

    rule: Callable[..., torch.Tensor]
    window: int

    def __getitem__(self, rows: Any) -> "_Mask":
        """Models cut their masks to the positions whose logits are asked for, and we ask for all."""
        return self

    def is_band(self) -> bool:
        keys, zero = torch.arange(2 * self.window + 8), torch.tensor(0)
        queries = torch.cat([keys[:4], keys[self.window - 2 : self.window + 2], keys[-8:]])[:, None]
        return bool((self.rule(zero, zero, queries, keys) == _band(queries, keys, self.window)).all())


def _mask(mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size or 0)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if position_bias is not None:
        raise ToolError("its attention adds a bias to its scores")
    # A trace has no values to look at, so masks are examined in a run before it.
    if not isinstance(attention_mask, _Mask) or not (torch.compiler.is_exporting() or attention_mask.is_band()):
        raise ToolError("its attention mask is neither causal nor a sliding window")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    result = _opaque_attend(query, key, value, float(scale), attention_mask.window, float(softcap or 0), s_aux)
    return result.transpose(1, 2).contiguous(), None


def use_opaque_attention(model: Any) -> None:
    AttentionInterface.register("xnnlower", _attention)
    AttentionMaskInterface.register("xnnlower", _mask)
    model.set_attn_implementation("xnnlower")
    if model.config._attn_implementation != "xnnlower":
        raise ToolError("it does not use transformers' attention interface")
