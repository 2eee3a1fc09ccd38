"""Whole factors on a dynamic height and width, as fixed filters. XNNPACK's reshape could not interleave two such axes.

Each channel has a group of its own, so that an infinity stays in it. A rule joins the groups where none can arrive.
"""

from collections.abc import Mapping

import torch

from xnnlower.backend.builder.elementwise import as_tensor
from xnnlower.backend.builder.movement import static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, convolve, deconvolve, image_layout, pool, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.serialization.graph import Convolution, Op

_MOST_PHASES = 4  # Of one filter for both axes. With more, it would be large, and one for each axis is as fast.


def enlarged(x: Tensor, factors: Mapping[int, int], is_linear: bool) -> Tensor:
    """Along one or both of the last two axes. A linear one repeats each pixel too, and then averages over a pixel."""
    channels, axes = static(x.shape[-3], "the number of channels"), (x.rank - 2, x.rank - 1)
    if is_linear:
        # This repeats the border, since a window that lies wholly in the padding gives the nearest pixel.
        x = pool(Op.MaxPooling2d, x, dict.fromkeys(sorted(factors), Slide(before=1, after=1)), x.rank - 3)
    down, across = (factors.get(axis, 1) for axis in axes)
    for step in [(down, across)] if down * across <= _MOST_PHASES else [(1, across), (down, 1)]:
        if step == (1, 1):
            continue
        unread = [(factor - factor // 2) * (is_linear and factor > 1) for factor in step]
        slides = [Slide(factor, factor, 1, border, border) for factor, border in zip(step, unread, strict=True)]
        x = deconvolve(x, as_tensor(torch.ones(channels, 1, *step)), slides, [0, 0], channels)
        if is_linear:
            box = torch.outer(*map(_box, step))
            x = convolve(
                x, as_tensor(box.repeat(channels, 1, 1, 1)), Slide(box.shape[0]), Slide(box.shape[1]), channels
            )
    return x


def _box(width: int) -> torch.Tensor:
    """A centred average. For an even width, the taps at both ends count half."""
    ends = [0.5] * (1 - width % 2)
    return torch.tensor([*ends, *[1.0] * (width - len(ends)), *ends]) / width


def spread_pixels(x: Tensor, factor: int) -> Tensor:
    """A pixel shuffle."""
    channels = static(x.shape[-3], "the number of channels") // factor**2
    weight = torch.eye(factor**2).view(-1, 1, factor, factor).repeat(channels, 1, 1, 1)
    return deconvolve(x, as_tensor(weight), [Slide(factor, factor)] * 2, [0, 0], channels)


def gathered_pixels(x: Tensor, factor: int) -> Tensor:
    """Its inverse."""
    channels, slide, layout = static(x.shape[-3], "the number of channels"), Slide(factor, factor), image_layout(x)
    filter = nodes.constant(torch.eye(factor**2).view(-1, factor, factor, 1).repeat(channels, 1, 1, 1))
    params = Convolution(
        **window_fields(slide, slide), groups=channels, group_input_channels=1, group_output_channels=factor**2
    )
    node = nodes.make(Op.Conv2d, x.stored(layout), filter, params=params)
    return Tensor.restored(node, layout, (*x.shape[:-3], node.shape[3], *node.shape[1:3]))
