"""Whole factors on a dynamic height and width, as fixed filters. XNNPACK's reshape could not interleave two such axes.

Each channel has a group of its own, so that an infinity stays in it. A rule joins the groups where none can arrive.
"""

from collections.abc import Mapping

import torch

from xnnlower.backend.builder.elementwise import as_tensor
from xnnlower.backend.builder.movement import static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import Slide, deconvolve, image_layout, pool, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.serialization.graph import Convolution, Op

_MOST_PHASES = 4  # Of one filter for both axes. With more, it would be large, and one for each axis is as fast.


def enlarged(x: Tensor, factors: Mapping[int, int], is_linear: bool) -> Tensor:
    """Along one or both of the last two axes. A linear one samples at the pixels' centres, and repeats the border."""
    if is_linear:
        # A window that lies wholly in the padding gives the nearest pixel.
        x = pool(Op.MaxPooling2d, x, dict.fromkeys(factors, Slide(before=1, after=1)), x.rank - 3)
    down, across = (factors.get(axis, 1) for axis in (x.rank - 2, x.rank - 1))
    channels = static(x.shape[-3], "the number of channels")
    for step in [(down, across)] if down * across <= _MOST_PHASES else [(1, across), (down, 1)]:
        (rows, height), (columns, width) = (_taps(factor, is_linear) for factor in step)
        if step != (1, 1):
            weight = as_tensor(torch.outer(rows, columns).repeat(channels, 1, 1, 1))
            x = deconvolve(x, weight, [height, width], [0, 0], channels)
    return x


def _taps(factor: int, is_linear: bool) -> tuple[torch.Tensor, Slide]:
    if not is_linear or factor == 1:
        return torch.ones(factor), Slide(factor, factor)
    length = 2 * factor - factor % 2
    distances = (torch.arange(length, dtype=torch.float64) - (length - 1) / 2).abs()
    border = factor + factor // 2
    return (1 - distances / factor).float(), Slide(length, factor, 1, border, border)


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
