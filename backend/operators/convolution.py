"""Convolutions in one to three dimensions."""

from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.builder.movement import concatenate, pad, static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, convolve, deconvolve, stepped
from xnnlower.backend.ir.sizes import replaced
from xnnlower.backend.operators.arguments import per_channel
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers

_CONSTANT_FILTER = Constraint(
    "the filter is constant",
    lambda call: call.is_constant("weight"),
    "its filter is computed at run time, and XNNPACK packs filters when it loads",
    "Make the filter a parameter or buffer that the model does not change.",
)


@lowers(
    aten.convolution.default,
    traits=Trait.WEIGHTED | Trait.NATIVE_HALF | Trait.EXACT,
    constraints=[_CONSTANT_FILTER],
    limits="in three dimensions, a batch of more than 1 allows just one dynamic axis",
)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    count = weight.rank - 2
    stride, padding, dilation, extra = (
        list(setting) * count if len(setting) == 1 else setting
        for setting in (stride, padding, dilation, output_padding)
    )
    kernel = [static(size, "the filter's shape") for size in weight.shape[2:]]
    slides = [Slide(*setting) for setting in zip(kernel, stride, dilation, padding, padding, strict=True)]
    unbatched = x.rank < weight.rank
    x = x.unsqueeze(0) if unbatched else x
    if count == 1:
        x, weight, slides, extra = x.unsqueeze(2), weight.unsqueeze(2), [Slide(), *slides], [0, *extra]
    if count == 3:
        x, weight = _depth_into_channels(x, weight, slides[0], extra[0] if transposed else None, groups)
    y = (
        _transposed(x, weight, slides[-2:], extra[-2:], groups)
        if transposed
        else convolve(x, weight, slides[-2], slides[-1], groups)
    )
    y = y.squeeze(2) if count == 1 else y.move_axis(1, 2) if count == 3 else y
    y = y if bias is None else add(y, per_channel(bias, y))
    return y.squeeze(0) if unbatched else y


def _transposed(x: Tensor, weight: Tensor, slides: list[Slide], extra: list[int], groups: int) -> Tensor:
    # ATen allows output padding up to the dilation, XNNPACK only up to the stride. Zero inputs supply the rest.
    for axis, slide, more in zip((-2, -1), slides, extra, strict=True):
        x = pad(x, x.rank + axis, 0, more // slide.stride)
    return deconvolve(
        x, weight, slides, [more % slide.stride for slide, more in zip(slides, extra, strict=True)], groups
    )


def _depth_into_channels(
    x: Tensor, weight: Tensor, depth: Slide, output_padding: int | None, groups: int
) -> tuple[Tensor, Tensor]:
    """A 2-D problem: each output depth joins the batch, and the slices under its window join the channels.

    `output_padding` is None unless the convolution is transposed.
    """
    starts = [tap * depth.dilation for tap in range(depth.kernel)]
    if output_padding is not None:
        # Along the depth, a transposed convolution is a plain one over spread-out slices, with the taps reversed.
        x = pad(x.unsqueeze(3), 3, 0, depth.stride - 1).reshape(replaced(x.shape, 2, x.shape[2] * depth.stride))
        border = depth.span - 1 - depth.before
        depth, starts = (
            depth.but(stride=1, before=border, after=border + output_padding - depth.stride + 1),
            starts[::-1],
        )
    count = depth.positions(x.shape[2])
    x = pad(x, 2, max(depth.before, 0), max(depth.after, 0))
    batch, channels, _, height, width = x.shape
    taps = [stepped(x, 2, start + max(-depth.before, 0), count, depth.stride).move_axis(1, -1) for start in starts]
    taps = [tap.reshape((batch, count, height, width, groups, channels // groups)) for tap in taps]
    stacked = concatenate(taps, 5).reshape((batch, count, height, width, channels * depth.kernel)).move_axis(-1, 2)
    first, second, _, *window = weight.shape
    if output_padding is None:
        return stacked, weight.move_axis(2, 1).reshape((first, depth.kernel * second, *window))
    grouped = weight.reshape((groups, first // groups, *weight.shape[1:]))
    return stacked, grouped.move_axis(3, 1).reshape((first * depth.kernel, second, *window))
