"""Takes the place of a model's attention, through transformers' interfaces, so that a trace has one node for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from xnnlower.support.errors import ToolError

# Arguments that change what attention computes, in ways that ExecuTorch's operator does not have.
_UNSUPPORTED = {
    "softcap": "caps its scores",
    "s_aux": "has learned sinks",
    "position_bias": "adds a bias to its scores",
}


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int) -> torch.Tensor:
    """Each query sees the `window` keys up to its own, or all of them for 0. The queries are the last positions.

    The operands are [1, heads, positions, width], and the result is [1, positions, heads, width].
    """
    keys = torch.arange(key.shape[2])
    visible = _band(keys[-query.shape[2] :, None], keys, window)
    result = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).contiguous()


def _band(queries: torch.Tensor, keys: torch.Tensor, window: int) -> torch.Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


opaque_attend = torch.library.custom_op("xnnlower::attend", attend, mutates_args=())
opaque_attend.register_fake(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))


@dataclasses.dataclass(frozen=True)
class _Mask:
    """Stands for the mask that transformers would build."""

    rule: Callable[..., torch.Tensor]
    window: int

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
    **options: Any,
) -> tuple[torch.Tensor, None]:
    for name, effect in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise ToolError(f"its attention {effect}, which ExecuTorch's attention operator can't do")
    if value.shape[-1] != query.shape[-1]:
        raise ToolError("its keys and values differ in width, which ExecuTorch's attention operator can't take")
    # A trace has no values to look at, so masks are examined in a run before it.
    if not isinstance(attention_mask, _Mask) or not (torch.compiler.is_exporting() or attention_mask.is_band()):
        raise ToolError("its attention mask is neither causal nor a sliding window")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return opaque_attend(query, key, value, float(scale), attention_mask.window), None


def use_opaque_attention(model: Any) -> None:
    AttentionInterface.register("xnnlower", _attention)
    AttentionMaskInterface.register("xnnlower", _mask)
    model.set_attn_implementation("xnnlower")
    if model.config._attn_implementation != "xnnlower":
        raise ToolError("it does not use transformers' attention interface")
