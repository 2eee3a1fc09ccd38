"""From a uint8 frame of any size to a network's pixels, in operators that a delegate takes."""

import dataclasses
import enum
from collections.abc import Callable

import torch
from torch import nn


def _triangle(distances: torch.Tensor) -> torch.Tensor:
    return (1 - distances.abs()).relu()


def _cubic(slope: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """Keys's kernel, with this slope at a distance of 1. As a sum of truncated powers it needs no comparison."""

    def kernel(distances: torch.Tensor) -> torch.Tensor:
        outer = (2 - distances.abs()).relu()
        inner = (outer - 1).relu()
        return outer * outer * (slope - slope * outer) + inner * inner * (3 + 4 * slope - 2 * inner)

    return kernel


def _lanczos(distances: torch.Tensor) -> torch.Tensor:
    angles = distances.abs().clamp(1e-4, 3) * torch.pi
    return angles.sin() * (angles / 3).sin() * 3 / (angles * angles)


@dataclasses.dataclass(frozen=True)
class Filter:
    kernel: Callable[[torch.Tensor], torch.Tensor]
    antialiases: bool  # Whether it widens as the frame shrinks.


FILTERS = [
    Filter(_triangle, True),
    Filter(_cubic(-0.5), True),
    Filter(_lanczos, True),
    Filter(_triangle, False),
    Filter(_cubic(-0.75), False),
]


class Fit(enum.Enum):
    STRETCH = enum.auto()  # To `resized`, whatever the frame's proportions.
    COVER = enum.auto()  # Until the shorter side is that of `resized`.
    CONTAIN = enum.auto()  # Until the frame fits into the top left of `resized`. A mask hides the rest.


@dataclasses.dataclass(frozen=True)
class Recipe:
    size: tuple[int, int]  # The height and width that the network takes, cut from the middle of the resized frame.
    resized: tuple[int, int]
    fit: Fit
    filter: Filter
    rounds_to_even: bool  # A margin of half a pixel. Otherwise it is rounded down.
    channels: list[int]  # For each of the network's, which of red, green and blue it is.
    scales: list[float]  # For each of the network's channels, what one level adds.
    offsets: list[float]


class Resizer(nn.Module):
    """Resizing is a matrix on either side of the frame. Both are computed in the file, from the frame's size."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.scales, self.offsets = (nn.Buffer(torch.tensor(x).view(-1, 1, 1)) for x in (recipe.scales, recipe.offsets))

    def forward(self, frame: torch.Tensor) -> dict[str, torch.Tensor]:
        """The network's arguments, by transformers' names."""
        height, width, _ = frame.shape
        resized, rows, columns = self._matrices(height, width)
        lines = (rows @ frame.flatten(1).float()).unflatten(1, (width, 3))
        return self._arguments(lines.permute(2, 0, 1).contiguous() @ columns.T, resized)

    def from_planes(self, frame: torch.Tensor) -> dict[str, torch.Tensor]:
        """The same for a frame that has its channels first."""
        resized, rows, columns = self._matrices(*frame.shape[1:])
        return self._arguments(rows @ frame.float() @ columns.T, resized)

    def _matrices(self, height: int, width: int) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        resized = self._resized(*(torch.scalar_tensor(size, dtype=torch.int64)[None] for size in (height, width)))
        rows, columns = map(self._weights, (height, width), resized, self.recipe.size)
        return resized, rows, columns

    def _arguments(self, levels: torch.Tensor, resized: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        recipe, levels = self.recipe, levels.clamp(0, 255)
        if recipe.channels != [0, 1, 2]:
            levels = levels[recipe.channels]
        pixels = levels * self.scales + self.offsets
        if recipe.fit is not Fit.CONTAIN:
            return {"pixel_values": pixels[None]}
        spare = (used.float() - torch.arange(float(size)) for used, size in zip(resized, recipe.size, strict=True))
        down, across = (each.clamp(0, 1) for each in spare)
        mask = down[:, None] * across
        return {"pixel_values": (pixels * mask)[None], "pixel_mask": mask[None]}

    def _resized(self, height: torch.Tensor, width: torch.Tensor) -> list[torch.Tensor]:
        tall, wide = self.recipe.resized
        if self.recipe.fit is Fit.COVER:
            return [size * tall // torch.minimum(height, width) for size in (height, width)]
        if self.recipe.fit is Fit.CONTAIN:
            return [
                ((height * wide - 1) // width + 1).clamp(max=tall),
                ((width * tall - 1) // height + 1).clamp(max=wide),
            ]
        return [torch.tensor([tall]), torch.tensor([wide])]

    def _weights(self, old: int, resized: torch.Tensor, new: int) -> torch.Tensor:
        """What each of the `old` pixels along an axis gives to each of the `new`."""
        recipe, margin = self.recipe, (resized - new).clamp(min=0)
        start = margin // 2 + (margin % 4 // 3 if recipe.rounds_to_even else 0)
        # No divisor is ever small. Bounds tell the compiler so, which would otherwise guard the network against NaN.
        step = torch.scalar_tensor(old, dtype=torch.int64).float() / resized.float().clamp(min=1)
        reach = step.clamp(min=1) if recipe.filter.antialiases else 1
        # Those past a contained frame repeat its last pixel, so that every row has weights.
        places = torch.minimum(torch.arange(float(new)) + start.float(), resized.float() - 1)
        centres, pixels = (places + 0.5) * step, torch.arange(old, dtype=torch.float32) + 0.5
        weights = recipe.filter.kernel(pixels / reach - (centres / reach)[:, None])
        return weights / weights.sum(1, keepdim=True).clamp(min=0.1)
