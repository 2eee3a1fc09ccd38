"""An encoder and a decoder as two methods that share no memory, which is how every app loads them.

The first returns the keys and values that all of the decoder's layers attend to. The second takes them with one token,
and keeps its own keys and values in buffers. It reads no slot past its position, so it needs no reset.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xnnlower.support.errors import ToolError


class Encoder(nn.Module):
    def __init__(self, preparation: nn.Module, model: Any, projections: Sequence[nn.Module], heads: int) -> None:
        super().__init__()
        self.preparation, self.model, self.heads = preparation, model.get_encoder(), heads
        self.projections = nn.ModuleList(projections)

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        """[keys and values of each layer, heads, positions, width]."""
        states = self.model(self.preparation(source))[0]
        return torch.cat([_by_head(project(states), self.heads) for project in self.projections])


class Decoder(nn.Module):
    def __init__(
        self, model: Any, decoding: nn.Module, start: int, width: int, shapes: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self.model, self.decoding, self.start, self.width = model, decoding, start, width
        for number, shape in enumerate(shapes):
            self.register_buffer(f"cache_{number}", torch.zeros(shape))

    def forward(self, token: torch.Tensor, encoded: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        own, given = list(self.buffers(recurse=False)), encoded.split(1)
        cache = EncoderDecoderCache(
            Cache([_Slots(*pair, position) for pair in zip(own[::2], own[1::2], strict=True)]),
            Cache([_Filled(*pair) for pair in zip(given[::2], given[1::2], strict=True)]),
        )
        is_seen = torch.arange(own[0].shape[2]) <= position
        logits = self.model(
            # With its keys and values at hand, only the shape of the encoder's own result is read.
            encoder_outputs=BaseModelOutput(encoded.new_zeros(1, encoded.shape[2], self.width)),
            decoder_input_ids=torch.where(position == 0, self.start, token),
            decoder_attention_mask=torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)[None, None, None],
            cache=cache,
            use_cache=True,
        ).logits
        return self.decoding(logits, position)


class _Filled(DynamicLayer):
    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def get_seq_length(self) -> Any:
        return self.keys.shape[2]


class _Slots(_Filled):
    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor) -> None:
        super().__init__(keys, values)
        self._position = position

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.index_copy_(2, self._position, key), self.values.index_copy_(2, self._position, value)

    def get_seq_length(self) -> Any:
        return self._position[0]


def split(
    model: Any, preparation: nn.Module, decoding: nn.Module, example: torch.Tensor, start: int, positions: int
) -> tuple[Encoder, Decoder]:
    """One step in transformers shows the caches' shapes, and which linear layers make the encoder's keys and values."""
    states = model.get_encoder()(preparation(example))[0]
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    model(
        encoder_outputs=BaseModelOutput(states), decoder_input_ids=torch.tensor([[start]]), cache=cache, use_cache=True
    )
    own, given = (
        [tensor for layer in part.layers for tensor in (layer.keys, layer.values)]
        for part in (cache.self_attention_cache, cache.cross_attention_cache)
    )
    if not given or len({tensor.shape for tensor in given}) > 1:
        raise ToolError("its decoder's layers do not all attend to the encoder in one shape")
    _, heads, _, width = given[0].shape
    shape = heads * width, states.shape[2]
    linears = [x for x in model.get_decoder().modules() if isinstance(x, nn.Linear) and x.weight.shape == shape]
    projections = [_maker_of(tensor, states, linears) for tensor in given]
    shapes = [(1, tensor.shape[1], positions, tensor.shape[3]) for tensor in own]
    return Encoder(preparation, model, projections, heads), Decoder(model, decoding, start, states.shape[2], shapes)


def _by_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _maker_of(cached: torch.Tensor, states: torch.Tensor, linears: Sequence[nn.Linear]) -> nn.Linear:
    first, size = cached[:, :, :2], float(cached.abs().max())
    for linear in linears:
        if torch.allclose(_by_head(linear(states[:, :2]), cached.shape[1]), first, atol=1e-4 * size):
            return linear
    raise ToolError("its decoder does more to the encoder's result than project it to keys and values")
