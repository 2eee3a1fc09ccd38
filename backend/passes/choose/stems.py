"""A convolution over an image of few channels, whose pixels are too short for a kernel or a copy to work on.

Such an image arrives plane by plane and has to be transposed anyway. Its windows are gathered around the transposes,
one axis at a time, while that axis has long stretches of memory.
"""

import dataclasses

from xnnlower.backend.builder.windows import Slide, slides_of, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF
from xnnlower.backend.ir.layers import filter_of, with_filter
from xnnlower.backend.ir.sizes import example
from xnnlower.backend.passes.choose.unrolling import FEW_CHANNELS, tap_runs, whole_product
from xnnlower.serialization.graph import Op


def planes_of(image: Node) -> Node | None:
    """The image as it lay before it was transposed for a convolution, if it has few channels."""
    is_transposed = image.op is Op.StaticTranspose and image.params.perm == (0, 2, 3, 1)
    return image.source if is_transposed and example(image.shape[3]) <= FEW_CHANNELS else None


def with_rows_as_channels(layer: Node) -> Node | None:
    """A convolution of one row, with a third of the taps for a 3x3 filter."""
    if (strips := _strips(layer)) is None:
        return None
    (_, width), depth = slides_of(layer.params), example(strips.shape[2])
    params = dataclasses.replace(layer.params, **window_fields(Slide(), width), group_input_channels=depth)
    filter = filter_of(layer).moved(lambda values: values.transpose(1, 2).flatten(2).unsqueeze(1))
    return with_filter(layer.reading(nodes.transpose(strips, (0, 1, 3, 2)), params=params), filter)


def as_product_of_planes(layer: Node) -> Node | None:
    """Each window becomes a row of one matrix."""
    if (strips := _strips(layer)) is None:
        return None
    (_, width), (batch, rows, columns, _) = slides_of(layer.params), layer.shape
    upright = nodes.transpose(strips, (0, 3, 2, 1))
    length = width.kernel * strips.shape[2]
    windows = nodes.reshape(_gathered(upright, width, example(columns)), (batch, columns * length, rows))
    windows = nodes.reshape(nodes.transpose(windows, (0, 2, 1)), (batch, rows, columns, length))
    return whole_product(windows, layer, filter_of(layer).values.transpose(1, 2))


def _strips(layer: Node) -> Node | None:
    """[batch, output row, each channel of each row under the filter, input column]."""
    height, _ = slides_of(layer.params)
    if (planes := planes_of(layer.source)) is None or height.kernel == 1:
        return None
    if layer.precision == HALF and filter_of(layer).is_half:
        planes = nodes.convert(nodes.convert(planes, HALF), FLOAT)  # The copies then run in float16.
    batch, channels, _, columns = planes.shape
    strips = _gathered(nodes.transpose(planes, (0, 2, 1, 3)), height, example(layer.shape[1]))
    return nodes.reshape(strips, (batch, layer.shape[1], height.kernel * channels, columns))


def _gathered(lines: Node, slide: Slide, count: int) -> Node:
    """[batch, line, ...] to [batch, window, the window's lines end to end]."""
    batch, size, *inner = lines.shape
    length, steps = example(inner[0] * inner[1]), -(-example(size) // slide.stride)
    lines = nodes.pad_axis(lines, 1, 0, steps * slide.stride - example(size))
    lines = nodes.reshape(lines, (batch, steps, slide.stride * length))
    parts = []
    for shift, run in tap_runs(slide, slide.before):
        parts.append(nodes.window(nodes.narrow(lines, 2, run.start * length, len(run) * length), 1, shift, count))
    return nodes.concatenate(parts, 2)
