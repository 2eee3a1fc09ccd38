"""From a decoder's graph to the bytes of a .pte."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from xnnlower.backend.insides import release
from xnnlower.hub.decoders.caching import add_caches
from xnnlower.hub.decoders.embeddings import decoder_of, embedding_of, flagged
from xnnlower.hub.decoders.files import DECODER, EMBEDDING, VISION, LanguageModel
from xnnlower.hub.decoders.seeing import Eyes
from xnnlower.hub.tasks.forms import LARGEST_SIDE, SMALLEST_SIDE
from xnnlower.pipeline.building import to_edge, to_pieces
from xnnlower.quantization.graph.deferred import Deferred, loaded
from xnnlower.quantization.graph.stored import replace_tensors
from xnnlower.support.errors import failing_as
from xnnlower.support.report import Progress

_TOKENS, _POSITION = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)


@torch.no_grad()
def lower_decoder(
    module: fx.GraphModule, form: LanguageModel, partitioner: Any, progress: Progress, eyes: Eyes | None = None
) -> Sequence[bytes | memoryview]:
    """The file, in pieces. The module is used up."""
    progress("Adding the cache")
    replace_tensors(module, _in_memory)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "_check_is_size")  # About a call in ExecuTorch's own cache operator.
        with failing_as("torch.export can't trace the model with a cache"):
            programs = _multimodal_methods(module, form, eyes) if eyes else {}
            add_caches(module, form, "forward")
            programs["forward"] = _over_tokens(module, form.chunk, _TOKENS, _POSITION)
        progress("Lowering")
        constants = form.constant_methods() | (eyes.viewing.sight.constant_methods() if eyes else {})
        edge = to_edge(programs, partitioner, constants)
        progress("Planning memory")
        pieces = to_pieces(edge)
    for program in programs.values():
        release(program)
    return pieces


def _in_memory(weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(loaded(weight), requires_grad=False) if isinstance(weight, Deferred) else weight


def _over_tokens(module: fx.GraphModule, most: int, *example: torch.Tensor) -> ExportedProgram:
    sizes = {1: Dim("tokens", min=1, max=most)}, *[None] * len(example[1:])
    return torch.export.export(module, example, dynamic_shapes=sizes)


def _multimodal_methods(module: fx.GraphModule, form: LanguageModel, eyes: Eyes) -> dict[str, ExportedProgram]:
    piece, (decoder, is_image) = eyes.viewing.sight.piece, decoder_of(module, eyes.is_block)
    add_caches(decoder, dataclasses.replace(form, chunk=piece), DECODER, is_image)
    replace_tensors(eyes.tower, _in_memory)
    frame = torch.zeros(1, 3, 40, 50, dtype=torch.uint8)
    sides = {axis: Dim(name, min=SMALLEST_SIDE, max=LARGEST_SIDE) for axis, name in ((2, "height"), (3, "width"))}
    return {
        EMBEDDING: _over_tokens(embedding_of(module, eyes.is_block), piece, _TOKENS),
        VISION: torch.export.export(_Encoder(eyes), (frame,), dynamic_shapes=(sides,)),
        DECODER: _over_tokens(decoder, piece, torch.zeros(1, 3, eyes.width + eyes.is_block), _POSITION),
    }


class _Encoder(torch.nn.Module):
    def __init__(self, eyes: Eyes) -> None:
        super().__init__()
        self.resizer, self.tower, self.is_flagged = eyes.viewing.resizer, eyes.tower, eyes.is_block

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        features = self.tower(self.resizer.from_planes(frame[0])["pixel_values"])
        return flagged(features, 1.0) if self.is_flagged else features
