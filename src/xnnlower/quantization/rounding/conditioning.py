"""Changes the basis of a linear layer's input, so that neither the input nor the weights have outliers.

XNNPACK's fastest kernels have one scale for a whole row of weights, and one for a whole row of inputs. A few large
values would leave the rest with no resolution. Scaling the channels and mixing them in small blocks evens them out,
and the weights undo both.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
from torch.nn import functional

from xnnlower.quantization.graph.deferred import mapped, row_blocks

# Mixing is a float product of its own, so only layers with many outputs can afford a large block.
_FEWEST_OUTPUTS_BY_BLOCK = {64: 4096, 32: 2048, 16: 32}
# How much of a channel's excess, in the inputs and in the weights, is moved to the other side.
_INPUT_POWER, _WEIGHT_POWER = 0.25, 0.5


@dataclasses.dataclass(frozen=True)
class Basis:
    gains: torch.Tensor  # Each input channel is multiplied by its gain.
    block: int  # Then each run of so many channels is mixed. 1 for no mixing.

    @staticmethod
    def choose(weight: torch.Tensor, moments: torch.Tensor) -> Basis:
        """`moments` is the mean of x xᵀ over the layer's inputs x."""
        # Each row has a scale of its own, so only its shape counts.
        pieces = [functional.normalize(weight[rows]).square().sum(0) for rows in row_blocks(weight)]
        shapes = torch.stack(pieces).sum(0)
        gains = _relative(shapes) ** (_WEIGHT_POWER / 2) / _relative(moments.diagonal()) ** (_INPUT_POWER / 2)
        return Basis(gains, mixed_block(weight))

    def of_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return mapped(weight, lambda rows: mixed(rows / self.gains, self.mixer))

    def of_moments(self, moments: torch.Tensor) -> torch.Tensor:
        return mixed(mixed(moments * self.gains, self.mixer).T * self.gains, self.mixer)

    @property
    def mixer(self) -> torch.Tensor | None:
        return _hadamard(self.block) if self.block > 1 else None


def mixed_block(weight: torch.Tensor) -> int:
    outputs, inputs = weight.shape
    blocks = [size for size, fewest in _FEWEST_OUTPUTS_BY_BLOCK.items() if inputs % size == 0 and outputs >= fewest]
    return max(blocks, default=1)


def mixed(x: torch.Tensor, mixer: torch.Tensor | None) -> torch.Tensor:
    """Each block of the last axis times the mixer. Mixing twice gives `x` back."""
    return x if mixer is None else functional.linear(x.unflatten(-1, (-1, len(mixer))), mixer).flatten(-2)


def _relative(energies: torch.Tensor) -> torch.Tensor:
    """About 1 for a typical channel, and never 0."""
    return energies / energies.mean().clamp(min=torch.finfo().tiny) + 1e-4


@functools.cache
def _hadamard(size: int) -> torch.Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return functools.reduce(torch.kron, [pair] * int(math.log2(size))) / math.sqrt(size)
