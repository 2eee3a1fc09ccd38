"""An encoder and a decoder as two methods that share no memory, which is how every app loads them.

The first returns all that the decoder attends to, as one tensor. The second takes that with one token, and keeps its
own keys and values in buffers. It reads no slot past its position, so it needs no reset.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xnnlower.hub.tasks.attention import Unprojected, can_use_own_attention, use_own_attention
from xnnlower.support.errors import ToolError


class _Encoder(nn.Module):
    def __init__(self, preparation: nn.Module, model: Any, projections: Sequence[nn.Module], heads: int) -> None:
        super().__init__()
        self.preparation, self.model, self.heads = preparation, model.get_encoder(), heads
        self.projections = nn.ModuleList(projections)

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        """[keys and values of each layer, heads, positions, width], or without projections [1, positions, width]."""
        states = self.model(self.preparation(source))[0]
        if not self.projections:
            return states
        return torch.cat([_by_head(project(states), self.heads) for project in self.projections])


class _Decoder(nn.Module):
    def __init__(
        self,
        model: Any,
        decoding: nn.Module,
        projections: Sequence[nn.Module],
        caches: Sequence[torch.Tensor],
        start: int,
        width: int,
    ) -> None:
        super().__init__()
        self.model, self.decoding, self.projections = model, decoding, nn.ModuleList(projections)
        self.start, self.width = start, width
        for number, cache in enumerate(caches):
            self.register_buffer(f"cache_{number}", cache)

    def forward(self, token: torch.Tensor, encoded: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        own, length = list(self.buffers(recurse=False)), encoded.shape[-2]
        given = [Unprojected(encoded, layer) for layer in self.projections] or encoded.split(1)
        cache = EncoderDecoderCache(
            Cache([_Slots(*pair, position[0]) for pair in zip(own[::2], own[1::2], strict=True)]),
            Cache([_Filled(*pair, length) for pair in zip(given[::2], given[1::2], strict=True)]),
        )
        token = torch.where(position == 0, self.start, token)
        is_seen = torch.arange(own[0].shape[2]) <= position
        logits = self.model(
            # With a filled cache, only the shape of the encoder's result is read.
            encoder_outputs=BaseModelOutput(encoded.new_zeros(1, length, self.width)),
            decoder_input_ids=token,
            decoder_attention_mask=torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)[None, None, None],
            cache=cache,
            use_cache=True,
        ).logits
        return self.decoding(logits, token, position)


class _Filled(DynamicLayer):
    def __init__(self, keys: Any, values: Any, length: Any) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized, self.length = keys, values, True, length

    def get_seq_length(self) -> Any:
        return self.length


class _Slots(_Filled):
    """Its length is a tensor, and says where the new token goes."""

    keys: torch.Tensor
    values: torch.Tensor

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        position = self.length[None]
        return self.keys.index_copy_(2, position, key_states), self.values.index_copy_(2, position, value_states)


def split(
    model: Any,
    preparation: nn.Module,
    decoding: nn.Module,
    example: torch.Tensor,
    start: int,
    positions: int,
    has_window: bool,
) -> tuple[nn.Module, nn.Module]:
    """One step in transformers shows the caches' shapes, and which linear layers make the encoder's keys and values.

    Those of a text are few, and the encoder computes them. A window of sound has too many to read for every token.
    """
    states, token = model.get_encoder()(preparation(example))[0], torch.tensor([[start]])
    cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
    model(encoder_outputs=BaseModelOutput(states), decoder_input_ids=token, cache=cache, use_cache=True)
    own, given = (
        [tensor for layer in part.layers for tensor in (layer.keys, layer.values)]
        for part in (cache.self_attention_cache, cache.cross_attention_cache)
    )
    if not given or len({tensor.shape for tensor in given}) > 1:
        raise ToolError("its decoder's layers do not all attend to the encoder in one shape")
    _, heads, _, width = given[0].shape
    shape = heads * width, states.shape[2]
    linears = [x for x in model.get_decoder().modules() if isinstance(x, nn.Linear) and x.weight.shape == shape]
    early, late = [_maker_of(tensor, states, linears) for tensor in given], []
    if has_window and can_use_own_attention(model):
        use_own_attention(model)
        early, late = [], [layer if number % 2 else _transposed(layer) for number, layer in enumerate(early)]
    caches = [torch.zeros(1, tensor.shape[1], positions, tensor.shape[3]) for tensor in own]
    return _Encoder(preparation, model, early, heads), _Decoder(model, decoding, late, caches, start, states.shape[2])


def _by_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _maker_of(cached: torch.Tensor, states: torch.Tensor, linears: Sequence[nn.Linear]) -> nn.Linear:
    first, size = cached[:, :, :2], float(cached.abs().max())
    for linear in linears:
        if torch.allclose(_by_head(linear(states[:, :2]), cached.shape[1]), first, atol=1e-4 * size):
            return linear
    raise ToolError("its decoder does more to the encoder's result than project it to keys and values")


def _transposed(linear: nn.Linear) -> nn.Linear:
    result = nn.Linear(linear.out_features, linear.in_features, bias=False, device="meta")
    result.weight = nn.Parameter(linear.weight.T.contiguous(), requires_grad=False)
    return result
