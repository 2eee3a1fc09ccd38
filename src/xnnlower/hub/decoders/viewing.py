"""A model's way from a frame to the embeddings that its decoder reads, found by showing it a photograph."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import fx
from torch.utils import _pytree as pytree

from xnnlower.hub.decoders.files import Sight
from xnnlower.hub.decoders.graphs import plain_graph
from xnnlower.hub.decoders.tracing import agree
from xnnlower.hub.tasks.forms import Medium
from xnnlower.hub.tasks.inputs import built_in
from xnnlower.hub.tasks.probing import recipe_of
from xnnlower.hub.tasks.resizing import Resizer
from xnnlower.support.errors import ToolError, failing_as

_PIECE = 512
_QUESTION = "What does this picture show? Name the colours of the things in it, and say where each of them is."


@dataclasses.dataclass(frozen=True)
class Viewing:
    """What the processor makes of a question about a photograph, uncut: the runner puts no text between tiles."""

    sight: Sight
    resizer: Resizer
    frames: list[np.ndarray]  # The first is the question's.
    inputs: dict[str, torch.Tensor]
    places: range  # Of the image, among the tokens.

    @staticmethod
    def of(processor: Any, image_token: int, context: int) -> Viewing:
        whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}

        def pixels(**arguments: Any) -> dict[str, torch.Tensor]:
            values = processor.image_processor(**arguments, **whole)["pixel_values"]
            return {"pixel_values": values[0] if values.dim() == 5 and values.shape[1] == 1 else values}

        def processed(text: str) -> dict[str, torch.Tensor]:
            image = Image.fromarray(frames[0])
            return dict(
                processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", **whole)
            )

        with failing_as("its processor does not take a photograph"):
            frames, resizer = built_in(Medium.PHOTOGRAPH), Resizer(recipe_of(pixels, None))
            marker = getattr(processor, "boi_token", None) or str(processor.image_token)
            content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
            prompt = marker + _QUESTION
            if processor.chat_template:
                prompt = processor.apply_chat_template(
                    [{"role": "user", "content": content}], add_generation_prompt=True
                )
            inputs, alone = processed(prompt), processed(marker)["input_ids"][0].tolist()
        places, own = _places(inputs["input_ids"][0].tolist(), image_token), _places(alone, image_token)
        if (length := inputs["input_ids"].shape[1]) >= context:
            raise ToolError(f"a question about an image has {length} tokens, which need a larger --context")
        around = (processor.tokenizer.decode(tokens) for tokens in (alone[: own.start], alone[own.stop :]))
        piece = min(max(_PIECE, len(own)), context)
        return Viewing(
            Sight(marker, next(around), next(around), image_token, len(own), piece), resizer, frames, inputs, places
        )

    def pixels(self, frame: np.ndarray) -> torch.Tensor:
        return self.resizer(torch.from_numpy(frame))["pixel_values"]


def _places(tokens: list[int], image_token: int) -> range:
    places = [place for place, token in enumerate(tokens) if token == image_token]
    if not places or places[-1] - places[0] >= len(places):
        raise ToolError("its processor does not give an image one run of tokens")
    return range(places[0], places[-1] + 1)


class _Features(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return _one_row(self.model.get_image_features(pixel_values=pixels).pooler_output)


class _Chain(torch.nn.Module):
    """The modules that a model calls for an image, without its own code between them, such as dropping blank tiles."""

    def __init__(self, parts: list[torch.nn.Module]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for part in self.parts:
            x = pytree.tree_leaves(part(x))[0]
        return _one_row(x)


def _one_row(features: Any) -> torch.Tensor:
    (tensor,) = pytree.tree_leaves(features)
    return tensor.reshape(1, -1, tensor.shape[-1])


@torch.no_grad()
def trace_vision(model: Any, viewing: Viewing) -> tuple[fx.GraphModule, torch.Tensor, torch.Tensor]:
    """A graph from pixels to embeddings, and transformers' own embeddings and logits for the question."""
    called: list[torch.nn.Module] = []
    given = {name: value for name, value in viewing.inputs.items() if name.startswith("pixel")}
    with failing_as("it does not take an image in transformers"):
        logits = model(**viewing.inputs, use_cache=False).logits
        hooks = [
            part.register_forward_hook(lambda part, *_: called.append(part)) for part in model.base_model.children()
        ]
        features = _one_row(model.get_image_features(**given).pooler_output)
        for hook in hooks:
            hook.remove()
    pixels = given["pixel_values"].reshape(1, *given["pixel_values"].shape[-3:])
    with failing_as("torch.export can't trace its vision tower"):
        # Where a model takes its images in groups, its own code depends on their values.
        module = plain_graph(_Chain(called) if given["pixel_values"].dim() > 4 else _Features(model), (pixels,))
        if not agree(module(pixels), features):
            raise ToolError("its vision tower needs more than an image's pixels")
    return module, features, logits
