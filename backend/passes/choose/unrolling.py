"""A convolution as matrix products over copies of its windows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from xnnlower.backend.builder.movement import runs_of
from xnnlower.backend.builder.windows import Slide, slides_of
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import filter_of, finished, sampled, with_bias_of
from xnnlower.backend.ir.sizes import example
from xnnlower.serialization.graph import Op

FEW_CHANNELS = 8


def as_one_product(layer: Node) -> Node | None:
    """Each window becomes a row of one matrix."""
    height, _ = slides_of(layer.params)
    # A slice of whole rows runs on one thread. With a spare column to drop, XNNPACK shares out the rows.
    shifted = _shifted_rows(
        _row_windows(layer, spare=int(height.kernel > 1 and height.stride == 1)), height, example(layer.shape[1])
    )
    windows = nodes.concatenate([nodes.narrow(rows, 2, 0, layer.shape[2]) for rows in shifted], 3)
    return whole_product(windows, layer, filter_of(layer).values)


def as_product_of_samples(layer: Node) -> Node:
    """The same for a dynamic height or width, where filters of one tap copy what slices cannot."""
    windows = layer.source
    for axis, slide in reversed(list(enumerate(slides_of(layer.params), 1))):
        if slide != Slide():
            starts = range(0, slide.span, slide.dilation)
            last = slide.span - 1 - slide.after
            taps = [sampled(windows, axis, start - slide.before, slide.stride, last - start) for start in starts]
            windows = nodes.concatenate(taps, 3)
    return whole_product(windows, layer, filter_of(layer).values)


def as_product_per_row(layer: Node) -> Node | None:
    """One product for each row of the filter, all on the same matrix. It copies outputs instead of inputs."""
    height, _ = slides_of(layer.params)
    if height.kernel == 1 or height.stride > 1:
        return None
    windows = _row_windows(layer, pad_rows=False)
    products = [_product(windows, layer, row) for row in filter_of(layer).values.unbind(1)]
    return _shifted_sum(products, layer, [(tap * height.dilation - height.before, 0) for tap in range(height.kernel)])


def as_product_per_tap(layer: Node) -> Node | None:
    """One product for each tap, on the image as it lies. This suits layers with fewer outputs than inputs."""
    height, width = slides_of(layer.params)
    if height.stride > 1 or width.stride > 1 or layer.params.group_output_channels > layer.params.group_input_channels:
        return None
    taps = list(itertools.product(range(height.kernel), range(width.kernel)))
    products = [_product(layer.source, layer, filter_of(layer).values[:, y, x]) for y, x in taps]
    shifts = [(y * height.dilation - height.before, x * width.dilation - width.before) for y, x in taps]
    return _shifted_sum(products, layer, shifts)


def as_product_per_phase(layer: Node) -> Node | None:
    """For an image of few channels, whose pixels are too short to copy one at a time.

    With the rows under the filter interleaved, a window is one stretch of memory, and every few windows abut.
    """
    height, width = slides_of(layer.params)
    channels, (batch, rows, columns, outputs) = layer.params.group_input_channels, layer.shape
    if channels > FEW_CHANNELS or width.dilation > 1 or height.kernel == 1:
        return None
    phases = math.ceil(width.kernel / width.stride)
    count, step = math.ceil(example(columns) / phases), width.stride * channels
    image = nodes.reshape(layer.source, (batch, layer.source.shape[1], 1, layer.source.shape[2] * channels))
    image = nodes.window(image, 3, -width.before * channels, ((count + 1) * phases - 1) * step)
    strips = _shifted_rows(_padded_to_whole_strides(image, 1, height, example(rows)), height, example(rows))
    interleaved = nodes.transpose(nodes.concatenate(strips, 2), (0, 1, 3, 2))
    filter = filter_of(layer).values.permute(0, 2, 3, 1).flatten(1, 2)
    filter = functional.pad(filter, (0, 0, 0, phases * step - width.kernel * channels))
    lines = nodes.reshape(interleaved, (batch, rows, interleaved.shape[2] * height.kernel))
    length, products = phases * step * height.kernel, []
    for phase in range(phases):
        windows = nodes.narrow(lines, 2, phase * step * height.kernel, count * length)
        products.append(whole_product(nodes.reshape(windows, (batch, rows, count, length)), layer, filter))
    result = nodes.reshape(nodes.concatenate(products, 3), (batch, rows, count * phases, outputs))
    return nodes.narrow(result, 2, 0, columns)


def whole_product(windows: Node, layer: Node, filter: torch.Tensor) -> Node:
    return with_bias_of(layer, _product(windows, layer, filter)).but(bounds=layer.bounds)


def _product(source: Node, layer: Node, filter: torch.Tensor) -> Node:
    scales = filter_of(layer).scales
    scales = None if scales is None else scales.reshape(-1, 1)
    weights = dataclasses.replace(filter_of(layer), values=filter.reshape(len(filter), -1), scales=scales)
    return nodes.fully_connected(source, nodes.constant(weights))


def _shifted_sum(images: list[Node], layer: Node, shifts: list[tuple[int, int]]) -> Node:
    parts = []
    for image, shift in zip(images, shifts, strict=True):
        for axis, start in enumerate(shift, 1):
            image = nodes.window(image, axis, start, example(layer.shape[axis]))
        parts.append(image)
    return finished(functools.reduce(functools.partial(nodes.binary, Op.Add), parts), layer)


def _padded_to_whole_strides(source: Node, axis: int, slide: Slide, count: int) -> Node:
    return nodes.window(source, axis, -slide.before, (count + math.ceil(slide.span / slide.stride) - 1) * slide.stride)


def tap_runs(slide: Slide, before: int = 0) -> Iterator[tuple[int, range]]:
    """With one stride's pixels side by side, neighbouring taps are one slice: so many strides on, and these pixels."""
    offsets = (divmod(tap * slide.dilation - before, slide.stride) for tap in range(slide.kernel))
    for shift, taps in itertools.groupby(offsets, key=lambda offset: offset[0]):
        yield from ((shift, run) for run in runs_of([phase for _, phase in taps]))


def _row_windows(layer: Node, pad_rows: bool = True, spare: int = 0) -> Node:
    """[batch, rows, output columns, the pixels under one row of the filter]."""
    height, width = slides_of(layer.params)
    columns, channels = example(layer.shape[2]) + spare, layer.params.group_input_channels
    image = _padded_to_whole_strides(layer.source, 2, width, columns)
    if pad_rows:
        image = _padded_to_whole_strides(image, 1, height, example(layer.shape[1]))
    image = nodes.reshape(image, (*image.shape[:2], image.shape[2] // width.stride, width.stride * channels))
    parts = []
    for shift, run in tap_runs(width):
        shifted = nodes.narrow(image, 2, shift, columns)
        parts.append(nodes.narrow(shifted, 3, run.start * channels, len(run) * channels))
    return nodes.concatenate(parts, 3)


def _shifted_rows(rows: Node, slide: Slide, count: int) -> list[Node]:
    """For each row of the filter, the rows that it meets."""
    batch, size, columns, length = rows.shape
    phases = nodes.reshape(rows, (batch, size // slide.stride, slide.stride * columns, length))
    offsets = (divmod(tap * slide.dilation, slide.stride) for tap in range(slide.kernel))
    return [
        nodes.narrow(nodes.narrow(phases, 1, shift, count), 2, phase * columns, columns) for shift, phase in offsets
    ]
