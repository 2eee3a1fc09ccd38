"""The data of a constant node."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch

# Up to this many elements, a constant is cheap to compare and to store twice.
SMALL = 4096
# A constant of more elements than this is left to be computed at run time, if its operands are much smaller.
LARGE = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """Values as the model stores them. With `scales` they are integers, and each scale covers one block."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    external_tag: str | None = None
    shared: bool = False  # Several nodes use these values as their filter, so changing them would store them twice.
    stays_wide: bool = False  # Stored in 8 bits, even if the values fit in 4.

    @functools.cached_property
    def identity(self) -> Hashable:
        scales = None if self.scales is None else _identity(self.scales)
        return _identity(self.values), scales, self.external_tag, self.stays_wide

    def real(self) -> torch.Tensor:
        values = self.values.float()
        return values if self.scales is None else values * spread(self.scales, values.shape)

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Weights:
        """The weights with their elements rearranged, still quantized if they were."""
        scales = None if self.scales is None else one_per_block(move(spread(self.scales, self.values.shape)))
        return dataclasses.replace(self, values=move(self.values), scales=scales)

    def scaled(self, factors: torch.Tensor) -> Weights | None:
        """The weights times broadcast factors, in the same storage type, or None if that type cannot hold them."""
        if self.shared or not is_moderate(factors[factors != 0]):
            return None
        if self.scales is None:
            values = (self.values.float() * factors).to(self.values.dtype if self.is_half else torch.float32)
            underflows = self.is_half and _nears_denormals(self.values, values, factors)
            return None if underflows or not all_finite(values) else dataclasses.replace(self, values=values)
        factors = factors.reshape((1,) * (self.values.dim() - factors.dim()) + factors.shape)
        along_rows_only = factors.numel() == factors.shape[0] and self.scales.shape[0] in (1, self.values.shape[0])
        if not (along_rows_only and (factors > 0).all() and is_moderate(self.scales * factors)):
            return None
        return dataclasses.replace(self, scales=self.scales * factors)

    @property
    def is_half(self) -> bool:
        return self.values.dtype in (torch.float16, torch.bfloat16)


def _nears_denormals(before: torch.Tensor, after: torch.Tensor, factors: torch.Tensor) -> bool:
    """Whether some factor shrinks all of its weights toward float16's denormals, which Arm takes for zero."""
    axes = [axis for axis, size in enumerate(factors.shape) if size == 1]
    return bool(((after.abs().amax(axes) < 2**-10) & (before.abs().amax(axes) >= 2**-10)).any())


def is_moderate(factors: torch.Tensor) -> bool:
    """Whether they are far from overflow and underflow, where the order of multiplications would matter."""
    return bool(((factors.abs() > 2**-64) & (factors.abs() < 2.0**64)).all())


def all_finite(values: torch.Tensor) -> bool:
    return all(extreme.isfinite() for extreme in torch.aminmax(values))


def spread(blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Each block's value at every position of the block."""
    for axis, size in enumerate(shape):
        if blocks.shape[axis] not in (1, size):
            blocks = blocks.repeat_interleave(size // blocks.shape[axis], axis)
    return blocks.expand(*shape) if shape else blocks


def one_per_block(values: torch.Tensor) -> torch.Tensor:
    """The inverse of `spread`, with the largest blocks that are uniform."""
    values = without_repeats(values)
    for axis, size in enumerate(values.shape):
        rows = values.movedim(axis, 0).reshape(size, -1)
        changes = (rows[1:] != rows[:-1]).any(1).nonzero().flatten() + 1
        values = values.movedim(axis, 0)[:: math.gcd(size, *changes.tolist())].movedim(0, axis)
    return values.contiguous()


def without_repeats(values: torch.Tensor) -> torch.Tensor:
    """The smallest tensor that broadcasts to `values`."""
    for axis, size in enumerate(values.shape):
        first = values.narrow(axis, 0, 1)
        if size > 1 and (
            values.stride(axis) == 0
            or (torch.equal(first, values.narrow(axis, size - 1, 1)) and torch.equal(first.expand_as(values), values))
        ):
            values = first
    return values


def raw_bytes(values: torch.Tensor) -> bytes:
    flat = values.reshape(-1) if values.numel() > 1 else values.new_empty(1).copy_(values.reshape(1))
    return flat.contiguous().view(torch.uint8).numpy().tobytes()


def _identity(values: torch.Tensor) -> Hashable:
    content = raw_bytes(values) if values.numel() <= SMALL else (values.data_ptr(), values.stride())
    return values.dtype, values.shape, content
