"""Max and average pooling in one to three dimensions, with fixed or adaptive windows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch._ops import OpOverload

from xnnlower.backend.builder import reductions
from xnnlower.backend.builder.elementwise import as_tensor, divide, scaled
from xnnlower.backend.builder.movement import gather, pad, static
from xnnlower.backend.builder.positions import greatest_in_windows
from xnnlower.backend.builder.products import mix
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, pool
from xnnlower.backend.facts import facts_of
from xnnlower.backend.ir.sizes import Size, Varying, largest, smallest
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers, uses_first_result_only
from xnnlower.backend.reading.stand_ins import STAND_INS
from xnnlower.serialization.graph import Op


@dataclasses.dataclass(frozen=True)
class PoolingWindow:
    """By axis: the window with its declared padding, and how far ceil_mode lets the last one overhang that."""

    slides: dict[int, Slide]
    overhangs: dict[int, int]
    channels: int

    @staticmethod
    def of(
        x: Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
    ) -> PoolingWindow:
        first = x.rank - len(kernel)
        settings = zip(kernel, stride or kernel, dilation, padding, padding, strict=True)
        slides = {axis: Slide(*setting) for axis, setting in enumerate(settings, first)}
        overhangs = {axis: _overhang(slide, x.shape[axis]) if ceil_mode else 0 for axis, slide in slides.items()}
        return PoolingWindow(slides, overhangs, first - 1)

    def reaching(self) -> dict[int, Slide]:
        """With the overhang as more padding."""
        return {axis: slide.but(after=slide.after + self.overhangs[axis]) for axis, slide in self.slides.items()}


def _overhang(slide: Slide, size: Size) -> int:
    # Rounding up adds at most stride - 1, and a window that would start in the padding is dropped.
    widest = slide.but(after=min(slide.after + slide.stride - 1, slide.span - 1))
    if isinstance(size, Varying):
        return widest.after - slide.after
    end = (widest.positions(size) - 1) * slide.stride + slide.span
    return max(largest(end) - (slide.before + size + slide.after), 0)


def _padded(x: Tensor, slides: dict[int, Slide], value: float = 0.0) -> Tensor:
    for axis, slide in slides.items():
        x = pad(x, axis, slide.before, slide.after, value)
    return x


def _unpadded(slides: dict[int, Slide]) -> dict[int, Slide]:
    return {axis: slide.but(before=0, after=0) for axis, slide in slides.items()}


_PLAIN_INDICES = Constraint(
    "if the indices are used, no NaN can reach it",
    lambda call: uses_first_result_only(call.node) or facts_of(call.arguments["x"]).range.is_finite,
    "its indices are used, and eager picks the last NaN of a window where XNNPACK would pick the first",
    "Use the values alone: drop return_indices.",
)
_STATIC_FOR_INDICES = "for indices, pooled axes are static"


@lowers(
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    traits=Trait.NATIVE_HALF | Trait.INDEX_RESULT,
    constraints=[_PLAIN_INDICES],
    limits=_STATIC_FOR_INDICES,
)
def max_pool(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    used: list[int],
) -> list[Tensor]:
    window = PoolingWindow.of(x, kernel_size, stride, padding, dilation, ceil_mode)
    slides = window.reaching()
    windows = {axis: _covered(slide, x.shape[axis]) for axis, slide in slides.items() if 1 in used}
    indices = [greatest_in_windows(x, windows)] if windows else []
    # A dilated window can straddle a short axis, where XNNPACK would answer with an edge pixel.
    if any(smallest(x.shape[axis]) < slide.dilation for axis, slide in slides.items()):
        x, slides = _padded(x, slides, -math.inf), _unpadded(slides)
    return [pool(Op.MaxPooling2d, x, slides, window.channels), *indices]


def _covered(slide: Slide, size: Size) -> list[range]:
    """The elements under each position of the window."""
    size = static(size, "an index")
    starts = (i * slide.stride - slide.before for i in range(largest(slide.positions(size))))
    return [
        range(max(start, start % slide.dilation), min(start + slide.span, size), slide.dilation) for start in starts
    ]


@lowers(aten.avg_pool2d.default, aten.avg_pool3d.default, traits=Trait.EXACT | Trait.TAME)
def average_pool(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    exact: bool,
) -> Tensor:
    window = PoolingWindow.of(x, kernel_size, stride, padding, [1] * len(kernel_size), ceil_mode)
    slides = window.reaching()
    if divisor_override and exact:
        return divide(pool(Op.DepthwiseConv2d, x, slides, window.channels), divisor_override)
    if divisor_override:
        return scaled(_mean_with_zeros(x, slides, window.channels), math.prod(kernel_size) / divisor_override)
    if count_include_pad:
        x = _padded(x, window.slides)
        slides = {axis: slide.but(before=0, after=window.overhangs[axis]) for axis, slide in slides.items()}
    if not exact and not any(_is_miscomputed(slide, x.shape[axis]) for axis, slide in slides.items()):
        return pool(Op.AvgPooling2d, x, slides, window.channels)
    ones = as_tensor(1.0).expand([size if axis in slides else 1 for axis, size in enumerate(x.shape)])
    if exact:
        sums, counts = (pool(Op.DepthwiseConv2d, each, slides, window.channels) for each in (x, ones))
        return divide(sums, counts)
    return divide(_mean_with_zeros(x, slides, window.channels), _mean_with_zeros(ones, slides, window.channels))


def _mean_with_zeros(x: Tensor, slides: dict[int, Slide], channels: int) -> Tensor:
    """Divides by the whole window. XNNPACK's own padding is left out of the divisor."""
    return pool(Op.AvgPooling2d, _padded(x, slides), _unpadded(slides), channels)


def _is_miscomputed(slide: Slide, size: Size) -> bool:
    """XNNPACK's average pooling can be wrong where the same window meets the padding at both ends."""
    padded_rows = math.ceil(slide.before / slide.stride) + math.ceil(slide.after / slide.stride)
    return padded_rows > max(smallest(slide.positions(smallest(size))), 1)


def _adaptive(
    op: Op,
    whole: Callable[[Tensor, list[int]], Tensor],
    uneven: Callable[[Tensor, int, list[range]], Tensor],
    x: Tensor,
    out: Result,
    count: int,
) -> Tensor:
    changed = [axis for axis in range(x.rank - count, x.rank) if out.shape[axis] != x.shape[axis]]
    x = whole(x, [axis for axis in changed if out.shape[axis] == 1])
    slides = {}
    for axis in (axis for axis in changed if out.shape[axis] != 1):
        windows = _adaptive_windows(x, out, axis)
        kernel, stride = len(windows[0]), windows[1].start
        if stride and all(window == range(i * stride, i * stride + kernel) for i, window in enumerate(windows)):
            slides[axis] = Slide(kernel, stride)
        else:
            x = uneven(x, axis, windows)
    return pool(op, x, slides, x.rank - count - 1)


def _adaptive_windows(x: Tensor, out: Result, axis: int) -> list[range]:
    old, new = (static(shape[axis], "an adaptive window") for shape in (x.shape, out.shape))
    return [range(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]


def _uneven_mean(x: Tensor, axis: int, windows: list[range], divides: bool = True) -> Tensor:
    matrix = torch.zeros(len(windows), windows[-1].stop)
    for row, window in zip(matrix, windows, strict=True):
        row[window.start : window.stop] = 1 / len(window) if divides else 1
    return mix(x, axis, matrix)


def _uneven_maximum(x: Tensor, axis: int, windows: list[range]) -> Tensor:
    # Short windows repeat their last element, which leaves their maximum as it is.
    kernel = max(map(len, windows))
    x = gather(x, axis, [min(window.start + i, window[-1]) for window in windows for i in range(kernel)])
    return pool(Op.MaxPooling2d, x, {axis: Slide(kernel, kernel)})


_ADAPTIVE = "a dynamic axis is pooled to size 1 or left as it is"


def _adaptive_average(x: Tensor, out: Result, count: int, exact: bool) -> Tensor:
    if not exact:
        return _adaptive(Op.AvgPooling2d, reductions.mean, _uneven_mean, x, out, count)
    whole, uneven = functools.partial(reductions.total, exact=True), functools.partial(_uneven_mean, divides=False)
    ones = as_tensor(1.0).expand((1,) * (x.rank - count) + x.shape[-count:])
    sums, counts = (_adaptive(Op.DepthwiseConv2d, whole, uneven, each, out, count) for each in (x, ones))
    return divide(sums, counts)


def _register_adaptive_average(count: int, target: OpOverload) -> None:
    register = lowers(target, traits=Trait.EXACT | Trait.TAME, ignored=["output_size"], limits=_ADAPTIVE)
    register(lambda x, out, exact: _adaptive_average(x, out, count, exact))


def _register_adaptive_maximum(count: int, target: OpOverload, traits: Trait = Trait.NONE) -> None:
    targets = [target, STAND_INS[target]] if target in STAND_INS else [target]

    @lowers(
        *targets,
        traits=traits | Trait.INDEX_RESULT,
        constraints=[_PLAIN_INDICES],
        ignored=["output_size"],
        limits=f"{_ADAPTIVE}; {_STATIC_FOR_INDICES}",
    )
    def adaptive_maximum(x: Tensor, out: Result, used: list[int]) -> list[Tensor]:
        windows = {axis: _adaptive_windows(x, out, axis) for axis in range(x.rank - count, x.rank) if 1 in used}
        indices = [greatest_in_windows(x, windows)] if windows else []
        return [_adaptive(Op.MaxPooling2d, reductions.greatest, _uneven_maximum, x, out, count), *indices]


_register_adaptive_average(2, aten._adaptive_avg_pool2d.default)
_register_adaptive_average(3, aten._adaptive_avg_pool3d.default)
_register_adaptive_maximum(1, aten.adaptive_max_pool1d.default, Trait.PRESERVED)
_register_adaptive_maximum(2, aten.adaptive_max_pool2d.default)
_register_adaptive_maximum(3, aten.adaptive_max_pool3d.default)
