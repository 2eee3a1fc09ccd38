"""Finds out what an image processor does by showing it frames. Its settings mean other things for each model."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image

from xnnlower.hub.tasks.resizing import FILTERS, Fit, Recipe, Resizer
from xnnlower.support.errors import ToolError

# Heights and widths that leave margins of both parities.
_SHAPES = [(375, 501), (499, 333), (301, 446), (422, 317)]
_LEVELS = 256
_MOST_ERROR = 1.0  # In levels, by root mean square. The processor's own rounding gives 0.4.


def follows_proportions(processor: Any) -> bool:
    """Whether the size of its result depends on the frame."""
    return len({_processed(processor, np.zeros((*shape, 3), np.uint8)).shape for shape in _SHAPES[:2]}) > 1


def recipe_of(processor: Any, shape: tuple[int, int] | None) -> Recipe:
    """For frames of this height and width, or with None for all. Raises ToolError if no recipe gives its pixels."""
    frames = [_texture(each) for each in ([shape] if shape else _SHAPES)]
    expected = [_processed(processor, frame) for frame in frames]
    if any(pixels.dim() != 3 for pixels in expected):
        raise ToolError("its image processor cuts a frame into several pieces")
    size = expected[0].shape[1], expected[0].shape[2]
    recipe = Recipe(size, size, Fit.STRETCH, FILTERS[0], False, *_colours(processor))

    def error(candidate: Recipe) -> float:
        resizer = Resizer(candidate)
        results = (resizer(torch.from_numpy(frame))["pixel_values"][0] for frame in frames)
        return max(
            float(((a - b) / resizer.scales).square().mean().sqrt()) for a, b in zip(results, expected, strict=True)
        )

    def best(changes: Iterable[dict[str, Any]]) -> Recipe:
        return min((dataclasses.replace(recipe, **change) for change in changes), key=error)

    if shape is None:
        tall, wide = _resized_square(processor, recipe)
        sizes = dict.fromkeys((max(tall + miss, size[0]), max(wide + miss, size[1])) for miss in (0, -1, 1))
        fits = [Fit.STRETCH, Fit.COVER] if tall == wide else [Fit.STRETCH]
        choices = itertools.product(sizes, fits, (False, True))
        recipe = best({"resized": resized, "fit": fit, "rounds_to_even": even} for resized, fit, even in choices)
    recipe = best({"filter": each} for each in FILTERS)
    if not (miss := error(recipe)) <= _MOST_ERROR:
        raise ToolError(
            "its image processor does more than resize, crop the middle and normalize "
            f"(the closest of those is off by {miss:.1f} levels)"
        )
    return recipe


def _processed(processor: Any, frame: np.ndarray) -> torch.Tensor:
    return processor(images=[Image.fromarray(frame)], return_tensors="pt")["pixel_values"][0].float()


def _middle(processor: Any, colour: Iterable[int]) -> torch.Tensor:
    pixels = _processed(processor, np.full((_LEVELS, _LEVELS, 3), list(colour), np.uint8))
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()


def _colours(processor: Any) -> tuple[list[int], list[float], list[float]]:
    black = _middle(processor, (0, 0, 0))
    gains = torch.stack([_middle(processor, 255 * primary) - black for primary in np.eye(3, dtype=int)]) / 255
    channels = gains.abs().argmax(0)
    return channels.tolist(), gains.gather(0, channels[None])[0].tolist(), black.tolist()


def _resized_square(processor: Any, recipe: Recipe) -> tuple[int, int]:
    """The size of a square frame before it is cropped, from how steep a ramp becomes."""
    ramp = np.broadcast_to(np.arange(_LEVELS, dtype=np.uint8)[:, None, None], (_LEVELS, _LEVELS, 3))
    down = _processed(processor, ramp.copy())[0].mean(1)
    across = _processed(processor, ramp.swapaxes(0, 1).copy())[0].mean(0)
    inner = (line[len(line) // 8 : -len(line) // 8].numpy() / recipe.scales[0] for line in (down, across))
    tall, wide = (round(_LEVELS / max(np.polyfit(np.arange(len(line)), line, 1)[0], 0.01)) for line in inner)
    return tall, wide


def _texture(shape: tuple[int, int]) -> np.ndarray:
    """With detail at every scale, so that a wrong filter or a shift of one pixel shows at any size."""
    random = np.random.default_rng(0)
    layers = [random.integers(0, 64, (shape[0] // n + 1, shape[1] // n + 1, 3), np.uint8) for n in (2, 8, 32)]
    fine, middling, coarse = (np.asarray(Image.fromarray(layer).resize(shape[::-1])) for layer in layers)
    return 32 + fine + middling + coarse
