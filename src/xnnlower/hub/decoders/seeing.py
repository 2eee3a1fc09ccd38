"""What an export adds for a model that sees images, and how that is judged."""

import dataclasses
from pathlib import Path

import torch
from torch import fx

from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.embeddings import with_image
from xnnlower.hub.decoders.files import TOKENIZER_FILE, LanguageModel, tokenizer_folder
from xnnlower.hub.decoders.viewing import Viewing
from xnnlower.judging.logits import Closeness, Reference
from xnnlower.quantization.graph.siblings import merge_sibling_linears
from xnnlower.quantization.rounding.simulation import Simulation
from xnnlower.quantization.searching.widths import Layer, quantize_weights
from xnnlower.stock.process import StockProcess
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Eyes:
    viewing: Viewing
    tower: fx.GraphModule  # From pixels to embeddings.
    width: int  # Of those.
    is_block: bool  # Whether an image's positions all see each other.
    logits: torch.Tensor  # The original's, for the question about an image.

    def quantize(self, progress: Progress) -> list[Layer]:
        """In 8 bits: two photographs are too few to choose what can do with 4."""
        merge_sibling_linears(self.tower)
        samples = [(self.viewing.pixels(frame),) for frame in self.viewing.frames]
        layers = quantize_weights(self.tower, samples, 8, None, lambda step: progress(f"{step} of the vision tower"))
        return [dataclasses.replace(layer, reason="the vision tower") for layer in layers]


@dataclasses.dataclass(frozen=True)
class ImageTrial:
    """The question about an image, and the logits that the file should give for each token after the image."""

    eyes: Eyes
    usable: list[int]
    reference: Reference

    @staticmethod
    @torch.no_grad()
    def of(module: fx.GraphModule, eyes: Eyes, usable: list[int]) -> "ImageTrial":
        viewing = eyes.viewing
        tokens, pixels = viewing.inputs["input_ids"], viewing.pixels(viewing.frames[0])
        features = (Simulation(eyes.tower, rounds_inputs).run(pixels) for rounds_inputs in (True, False))
        simulated, exact = (with_image(module, each, viewing.places, eyes.is_block) for each in features)
        rows = list(range(viewing.places.stop - 1, tokens.shape[1]))
        return ImageTrial(eyes, usable, Reference.of(simulated, tokens, rows, usable, exact))

    def result(self, path: Path, form: LanguageModel, process: StockProcess) -> tuple[Closeness, str]:
        """How close the file is to the original, and what is wrong with it."""
        viewing, tokenizer_file = self.eyes.viewing, str(tokenizer_folder(path) / TOKENIZER_FILE)
        tokens, places = viewing.inputs["input_ids"][0].tolist(), viewing.places
        opening = [tokens[: places.start]] if places.start else []
        parts = [*opening, viewing.frames[0], *([token] for token in tokens[places.stop :])]
        logits, picked = process.call("apply", sessions.try_image, str(path), tokenizer_file, form, parts)
        got = torch.from_numpy(logits[len(opening) :])[:, self.usable]
        fault = self.reference.disagreement(got)
        if not fault and picked != logits[-1].argmax():
            fault = "the multimodal runner does not pick its likeliest token"
        closeness = Closeness.of(got, self.eyes.logits[0, places.stop - 1 :, self.usable])
        return closeness, fault and f"after an image, {fault}"
