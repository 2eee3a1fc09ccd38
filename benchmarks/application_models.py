"""Whole applications, from the raw input to the answer."""

from typing import Any, NamedTuple

import skimage.data
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim, ExportedProgram, export
from torch.nn import functional

MINILM, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", 256


class Application(NamedTuple):
    model: nn.Module
    programs: dict[str, ExportedProgram]
    # What is timed, by a label: each method, its inputs, and how often it runs.
    uses: dict[str, list[tuple[str, tuple[Any, ...], int]]]


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=21)
        # Untrained batch norms let activations fade until nothing is left to compare.
        torch.optim.swa_utils.update_bn([torch.randn(2, 3, 256, 256)], self.model)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        image = functional.interpolate(frame.permute(2, 0, 1)[None].float(), (520, 520), mode="bilinear")
        return self.model((image / 255 - self.mean) / self.deviation)["out"].argmax(1)


class Embedder(nn.Module):
    """For padded batches."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        return functional.normalize((tokens * weights).sum(1) / weights.sum(1))


def _lraspp() -> Application:
    model, inputs = Segmenter().eval(), (torch.from_numpy(skimage.data.coffee()),)
    return Application(model, {"forward": export(model, inputs)}, {"400x600": [("forward", inputs, 1)]})


def _sentences(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.linspace(length, length / 2, batch)[:, None]
    return torch.randint(1000, 9000, (batch, length)), (torch.arange(length) < lengths).long()


def _minilm() -> Application:
    model = Embedder().eval()
    sizes = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=2, max=LONGEST)}
    program = export(model, _sentences(4, 48), dynamic_shapes=(sizes, sizes))
    uses = {f"{b}x{n}": [("forward", _sentences(b, n), 1)] for b, n in [(1, 16), (4, 48), (8, 128)]}
    return Application(model, {"forward": program}, uses)


APPLICATIONS = {"lraspp": _lraspp, "minilm": _minilm}
