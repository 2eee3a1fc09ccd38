"""An image cut into patches and put together again: `unfold`, `fold` and the pixel shuffles."""

import functools
import math

from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.builder.movement import concatenate, narrow, pad, sliding_windows, static
from xnnlower.backend.builder.spreading import gathered_pixels, spread_pixels
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, stepped
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.registry import Trait, aten, lowers

_MOVES = Trait.MOVES | Trait.PRESERVED


def _slides(kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> list[Slide]:
    return [Slide(*each) for each in zip(kernel_size, stride, dilation, padding, padding, strict=True)]


@lowers(aten.im2col.default, traits=_MOVES, limits="the batch or the image's size is static")
def unfold(
    x: Tensor, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int], out: Result
) -> Tensor:
    """The taps lie side by side as channels, as a convolution reads them, and a linear takes them as they lie."""
    channels = x.shape[-3]
    x = x.move_axis(-3, -1)
    for axis, slide in zip(
        (x.rank - 2, x.rank - 3), _slides(kernel_size, dilation, padding, stride)[::-1], strict=True
    ):
        x = _windows(pad(x, axis, slide.before, slide.after), axis, slide.but(before=0, after=0))
    patches = x.reshape((*out.shape[:-2], out.shape[-1], math.prod(kernel_size), channels))
    return patches.move_axis(-1, -3).move_axis(-2, -1).reshape(out.shape)


def _windows(x: Tensor, axis: int, slide: Slide) -> Tensor:
    """Each position of the window along one axis, with its taps joined along the last."""
    count, last = slide.positions(x.shape[axis]), x.rank - 1
    if not isinstance(count, int) or slide.dilation > 1 or x.is_rigid:
        taps = [stepped(x, axis, tap * slide.dilation, count, slide.stride) for tap in range(slide.kernel)]
        return concatenate([Tensor.of(tap.contiguous()) for tap in taps], last)
    windows = sliding_windows(x, axis, slide.kernel, slide.stride, count).move_axis(axis + 1, -2)
    return windows.reshape((*windows.shape[:-2], slide.kernel * x.shape[last]))


@lowers(
    aten.col2im.default,
    traits=Trait.PRESERVED | Trait.EXACT | Trait.TAME,
    ignored=["output_size"],
    limits="the image's size is static",
)
def fold(
    x: Tensor, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int], out: Result
) -> Tensor:
    sizes = [static(size, "folding") for size in out.shape[-2:]]
    slides = _slides(kernel_size, dilation, padding, stride)
    counts = [slide.positions(size) for slide, size in zip(slides, sizes, strict=True)]
    *batch, channels = out.shape[:-2]
    x = x.reshape((*batch, channels, *kernel_size, *counts))
    first = len(batch)
    x = x.permute([*range(first), first + 3, first + 1, first + 4, first + 2, first])
    x = _overlapped(_overlapped(x, first, slides[0], sizes[0]), first + 1, slides[1], sizes[1])
    return x.move_axis(-1, -3)


def _overlapped(x: Tensor, axis: int, slide: Slide, size: int) -> Tensor:
    """The sum of the windows along this axis, whose taps lie along the next. It adds a stride of taps at a time."""
    outer, (count, taps), inner = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    if slide.dilation > 1:
        apart = pad(x.reshape((*outer, count * taps, 1, *inner)), axis + 1, 0, slide.dilation - 1)
        x = apart.reshape((*outer, count, taps * slide.dilation, *inner))
    parts, shifts = [], math.ceil(slide.span / slide.stride)
    for shift in range(shifts):
        start = shift * slide.stride
        length = min(slide.stride, slide.span - start)
        part = pad(narrow(x, axis + 1, start, length), axis + 1, 0, slide.stride - length)
        parts.append(pad(part, axis, shift, shifts - 1 - shift))
    covered = static(count + shifts - 1, "folding") * slide.stride
    total = functools.reduce(add, parts).reshape((*outer, covered, *inner))
    return narrow(pad(total, axis, 0, max(slide.before + size - covered, 0)), axis, slide.before, size)


@lowers(aten.pixel_shuffle.default, traits=_MOVES)
def pixel_shuffle(x: Tensor, upscale_factor: int, out: Result) -> Tensor:
    if count_varying(x.shape[-2:]) and x.is_rigid:
        return spread_pixels(x, upscale_factor)
    *batch, _, height, width = x.shape
    parts = x.reshape((*batch, out.shape[-3], upscale_factor, upscale_factor, height, width))
    return parts.move_axis(-4, -2).move_axis(-4, -1).reshape(out.shape)


@lowers(aten.pixel_unshuffle.default, traits=_MOVES)
def pixel_unshuffle(x: Tensor, downscale_factor: int, out: Result) -> Tensor:
    if count_varying(x.shape[-2:]) and x.is_rigid:
        return gathered_pixels(x, downscale_factor)
    *_, height, width = out.shape
    parts = x.reshape((*x.shape[:-2], height, downscale_factor, width, downscale_factor))
    return parts.move_axis(-3, -4).move_axis(-1, -3).reshape(out.shape)
