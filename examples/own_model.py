"""Wraps a model of one's own, so that its file takes a camera's frame and gives a mask.

xnnlower lower examples/own_model.py:build -o mask.pte    does what running this script does.
"""

import skimage.data
import torch
from torch import nn
from torch.nn import functional

from xnnlower import tools

SIZE = 128, 192


class Masker(nn.Module):
    """What the app would do before and after the network goes into the file, where the delegate does it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        """From uint8[height, width, 3] to each pixel's chance of being in the foreground."""
        image = functional.interpolate(frame.permute(2, 0, 1)[None].float(), SIZE, mode="bilinear", antialias=True)
        logits = self.network((image / 255 - self.mean) / self.deviation)
        return functional.interpolate(logits, frame.shape[:2], mode="bilinear").sigmoid()[0, 0]


def build() -> tuple[nn.Module, torch.Tensor]:
    """The example input is a real one, since the file is checked on it."""
    network = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 1, 3, 1, 1))  # Yours goes here.
    # "coffee" is by Rachel Michetti, CC0, as shipped with scikit-image.
    return Masker(network).eval(), torch.from_numpy(skimage.data.coffee())


if __name__ == "__main__":
    report = tools.lower(build(), "mask.pte", progress=print)
    print(f"Delegates: {report.explanation.delegates}. Operators outside: {len(report.explanation.refusals)}.")
