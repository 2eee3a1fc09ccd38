"""A layer that reads an image enlarged by repetition, as decoders do, multiplies each pixel only once."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch

from xnnlower.backend.builder.windows import Slide, slides_of
from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import filter_of, finished, with_bias_of, with_filter
from xnnlower.backend.ir.sizes import count_varying, example, example_shape, product, replaced
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import CONCATENATIONS, Op

# With fewer, the sums and copies that follow cost about as much as the products that are saved.
_FEWEST_CHANNELS = 32


@rule(Op.Conv2d, Op.FullyConnected, breaks=Need.EXACT)
def multiply_before_enlarging(node: Node, readers: Readers) -> Node | None:
    """One product for each tap, on the small image. What is joined to it keeps a layer of its own."""
    source, filter = node.source, filter_of(node)
    if node.rank != 4 or node.type != FLOAT or filter.scales is not None or filter.shared:
        return None
    if count_varying(source.shape[1:]) or not _keeps_pixels_in_place(node):
        return None
    parts, start = _joined_by_channel(source), 0
    for i, part in enumerate(parts):
        channels = example(part.shape[3])
        if channels >= _FEWEST_CHANNELS and (small := _before_enlarging(part)):
            own = _reading_channels(node, part, range(start, start + channels))
            if len(parts) == 1:
                return finished(_from_small(own, small), node.but(inputs=node.inputs[:2]))
            others = [*range(start), *range(start + channels, example(source.shape[3]))]
            rest = _reading_channels(node, nodes.concatenate([*parts[:i], *parts[i + 1 :]], 3), others)
            total = nodes.binary(Op.Add, _from_small(own.but(inputs=own.inputs[:2]), small), rest)
            return finished(total, node.but(inputs=node.inputs[:2]))
        start += channels
    return None


def _joined_by_channel(image: Node) -> list[Node]:
    joined = image.source if image.op is Op.StaticReshape else image
    if joined.op not in CONCATENATIONS or joined.shape[joined.params.axis :] != image.shape[3:]:
        return [image]
    return [nodes.reshape(part, (*image.shape[:3], part.shape[-1])) for part in joined.inputs]


def _slides(layer: Node) -> tuple[Slide, Slide]:
    return slides_of(layer.params) if layer.op is Op.Conv2d else (Slide(), Slide())


def _keeps_pixels_in_place(layer: Node) -> bool:
    is_centred = all(x.stride == 1 and x.before == x.after == x.kernel // 2 * x.dilation for x in _slides(layer))
    return is_centred and layer.shape[:3] == layer.source.shape[:3] and not (layer.params and layer.params.groups > 1)


def _before_enlarging(image: Node) -> Node | None:
    """The image of which this one repeats each row or column."""
    (_, height, width, channels), small = example_shape(image.shape), image
    while True:
        copies = small
        while copies.op is Op.StaticReshape:
            copies = copies.source
        if copies.op not in CONCATENATIONS or len(set(copies.inputs)) > 1:
            break
        stretch, times = product(copies.source.shape[copies.params.axis :]), len(copies.inputs)
        if stretch == channels and width % times == 0:
            width //= times
        elif stretch == width * channels and height % times == 0:
            height //= times
        else:
            break
        small = copies.source
    return None if small is image else nodes.reshape(small, (image.shape[0], height, width, channels))


def _reading_channels(layer: Node, source: Node, channels: Sequence[int]) -> Node:
    params = layer.params and dataclasses.replace(layer.params, group_input_channels=len(channels))
    filter = filter_of(layer).moved(lambda values: values[..., torch.tensor(channels)])
    return with_filter(layer.reading(source, params=params, bounds=None), filter)


def _from_small(layer: Node, small: Node) -> Node:
    height, width = _slides(layer)
    taps = filter_of(layer).moved(lambda values: values.reshape(len(values), height.kernel, width.kernel, -1))
    products = {}
    for y, x in itertools.product(range(height.kernel), range(width.kernel)):
        tap = nodes.fully_connected(small, nodes.constant(dataclasses.replace(taps, values=taps.values[:, y, x])))
        # Only the middle tap never meets padding.
        products[y, x] = with_bias_of(layer, tap) if (y, x) == (height.kernel // 2, width.kernel // 2) else tap
    columns = [
        _enlarged_sum([products[y, x] for y in range(height.kernel)], 1, height, example(layer.shape[1]))
        for x in range(width.kernel)
    ]
    return _enlarged_sum(columns, 2, width, example(layer.shape[2]))


def _enlarged_sum(taps: Sequence[Node], axis: int, slide: Slide, size: int) -> Node:
    """The sum of the taps' products, as if each had been enlarged to `size` and then shifted into place."""
    count = example(taps[0].shape[axis])
    times, phases = size // count, []
    for phase in range(times):
        shifts = ((phase + i * slide.dilation - slide.before) // times for i in range(slide.kernel))
        shifted = (nodes.window(tap, axis, shift, count) for tap, shift in zip(taps, shifts, strict=True))
        phases.append(functools.reduce(functools.partial(nodes.binary, Op.Add), shifted))
    return nodes.reshape(nodes.concatenate(phases, axis + 1), replaced(taps[0].shape, axis, size))
