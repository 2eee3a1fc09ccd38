"""torchvision's `roi_align`, for which the runtime has no kernel.

On a small map, each bin gets a weight for every row and every column, which makes two matrix products. On a large one,
the pixels around each sample are copied out.
"""

import dataclasses

import torch
from torch import Tensor, fx
from torch.nn import functional

from xnnlower.backend.ir.sizes import planned, size_of
from xnnlower.backend.reading.calls import name_of
from xnnlower.partitioner.respelling.editing import Substitution, spell_as
from xnnlower.partitioner.respelling.loops import blocks, scan

_COPY = 20  # Copying and weighing an element takes as long as this many multiplications in a product.
_MOST_ELEMENTS = 2**19  # Of what one block of boxes is computed from, so that it stays in the cache.
_FEWEST_BOXES = 16  # Each block of products packs the map anew.
# Where their number follows the box, samples lie over half a pixel apart. So this many span two pixels, with room.
_NEARBY = 6


def _is_alignment(node: fx.Node) -> bool:
    return name_of(node) == "torchvision.roi_align.default"


@dataclasses.dataclass(frozen=True)
class _Bins:
    """Along one axis. Tensors are [box, bin, sample, pixel], or broadcast to that."""

    starts: Tensor
    length: Tensor
    ratio: int  # The samples in a bin. If it is not positive, there is one for each pixel that the bin has begun.
    pixels: int

    def samples(self, numbers: Tensor, count: Tensor | int) -> tuple[Tensor, Tensor]:
        """Where they lie, and their share of the bin. One that is over a pixel outside the map has none."""
        places = self.starts + (numbers + 0.5) * self.length / count
        is_inside = (places >= -1) & (places <= self.pixels)
        return places.clamp(0, self.pixels - 1), is_inside.to(places.dtype) / count

    def matrix(self) -> Tensor:
        """[box, bin, pixel]."""
        pixels = torch.arange(self.pixels, dtype=self.starts.dtype)
        numbers = torch.arange(self.ratio if self.ratio > 0 else _NEARBY, dtype=pixels.dtype)[:, None]
        if self.ratio > 0:
            places, shares = self.samples(numbers, self.ratio)
        else:
            count = self.length.ceil()
            some = count.clamp(min=1)
            first = ((pixels - 1 - self.starts) / (self.length / some).clamp(min=0.5) - 0.5).floor()
            numbers = numbers + torch.minimum(first.clamp(min=0), some - 1)
            places, shares = self.samples(numbers, some)
            shares = shares * (numbers < count)
        return ((1 - (places - pixels).abs()).relu() * shares).sum(2)

    def neighbours(self) -> tuple[Tensor, Tensor]:
        """[box, bin, the pixels on both sides of each sample], and their weights."""
        places, shares = self.samples(torch.arange(self.ratio, dtype=self.starts.dtype)[:, None], self.ratio)
        low = places.floor()
        pixels = torch.cat([low, (low + 1).clamp(max=self.pixels - 1)], 2)
        return pixels[..., 0], torch.cat([(1 - (places - low)) * shares, (places - low) * shares], 2)[..., 0]


def _aligned(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    batch, channels, rows, columns = (planned(size_of(size)) for size in x.shape)
    copied = width * (2 * ratio) ** 2
    copies = ratio > 0 and _COPY * copied < batch * rows * columns

    def of_boxes(boxes: Tensor, x: Tensor, pixels: Tensor) -> Tensor:
        bins = []
        for side, count, size in ((2, height, x.shape[2]), (1, width, x.shape[3])):
            start, end = (boxes[:, i, None, None, None] * scale - 0.5 * aligned for i in (side, side + 2))
            length = (end - start if aligned else (end - start).clamp(min=1)) / count
            starts = start + torch.arange(count, dtype=boxes.dtype)[:, None, None] * length
            bins.append(_Bins(starts, length, ratio, size))
        return (_by_copies if copies else _by_products)(x.shape, pixels, boxes[:, 0], *bins)

    # Ahead of the loop, in whose body ExecuTorch would view the wrong memory.
    pixels = x.permute(0, 2, 3, 1).contiguous().view(-1, x.shape[1] * (1 if copies else x.shape[3]))
    count = boxes.shape[0]
    size = max(1 if copies else _FEWEST_BOXES, _MOST_ELEMENTS // (height * (copied if copies else columns) * channels))
    if planned(size_of(count)) <= size:
        return of_boxes(boxes, x, pixels).permute(0, 3, 1, 2).contiguous()
    in_blocks = functional.pad(boxes, (0, 0, 0, size)).index_select(0, blocks(count, size).flatten()).view(-1, size, 5)
    _, results = scan(lambda idle, *rest: [idle, of_boxes(*rest)], [torch.zeros(1)], [in_blocks], x, pixels)
    return results.permute(0, 1, 4, 2, 3).contiguous().flatten(0, 1).index_select(0, torch.arange(count))


def _by_products(shape: torch.Size, image_rows: Tensor, numbers: Tensor, down: _Bins, across: _Bins) -> Tensor:
    batch, channels, _, width = shape
    rows = down.matrix()
    if not (isinstance(batch, int) and batch == 1):
        is_own = numbers[:, None, None, None] == torch.arange(batch, dtype=numbers.dtype)[:, None]
        rows = (rows[:, :, None] * is_own).flatten(2)
    return across.matrix()[:, None] @ (rows @ image_rows).unflatten(2, (width, channels))


def _by_copies(shape: torch.Size, pixels: Tensor, numbers: Tensor, down: _Bins, across: _Bins) -> Tensor:
    _, channels, height, width = shape
    (rows, row_weights), (columns, column_weights) = down.neighbours(), across.neighbours()
    row_starts = (numbers.long()[:, None, None] * height + rows.long()) * width
    places = row_starts[:, :, None, :, None] + columns.long()[:, None, :, None, :]
    weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]).flatten(3)
    return (pixels.index_select(0, places.flatten()).view(*weights.shape, channels) * weights[..., None]).sum(3)


SUBSTITUTION = Substitution(_is_alignment, lambda node: spell_as(node, _aligned, *node.args))
