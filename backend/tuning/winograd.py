"""Winograd's minimal filtering, F(2, 3) and F(4, 3), from XNNPACK's nodes.

Strided depthwise convolutions transform the input tiles, one FullyConnected multiplies each tile position, and
additions transform back. The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from xnnlower.backend.builder import nodes
from xnnlower.backend.builder.windows import Slide, slides_of, window_fields
from xnnlower.backend.ir import Node
from xnnlower.backend.passes.kernels import depthwise
from xnnlower.backend.passes.operands import filter_of
from xnnlower.backend.sizes import example, replaced
from xnnlower.backend.tuning.unrolling import window
from xnnlower.backend.weights import Weights
from xnnlower.serialization.graph import Op

_FEWEST_CHANNELS = 16


def _add(a: Node, b: Node) -> Node:
    return nodes.binary(Op.Add, a, b)


def _subtract(a: Node, b: Node) -> Node:
    return nodes.binary(Op.Subtract, a, b)


def _times(factor: float, a: Node) -> Node:
    return nodes.binary(Op.Multiply, a, nodes.scalar(factor))


def _two_outputs(m: Sequence[Node]) -> list[Node]:
    return [_add(_add(m[1], m[2]), m[0]), _subtract(_subtract(m[1], m[2]), m[3])]


def _four_outputs(m: Sequence[Node]) -> list[Node]:
    near_sum, near_difference = _add(m[1], m[2]), _subtract(m[1], m[2])
    far_sum, far_difference = _add(m[3], m[4]), _subtract(m[3], m[4])
    return [
        _add(_add(m[0], near_sum), far_sum),
        _add(_add(far_difference, far_difference), near_difference),
        _add(_times(4, far_sum), near_sum),
        _add(_add(_times(8, far_difference), near_difference), m[5]),
    ]


@dataclasses.dataclass(frozen=True)
class Transform:
    """Along one axis."""

    tile: int
    inputs: list[list[float]]
    filters: list[list[float]]
    outputs: Callable[[Sequence[Node]], list[Node]]


_NONE = Transform(1, [[1]], [[1]], list)
TWO = Transform(
    2,
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    _two_outputs,
)
FOUR = Transform(
    4,
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    [
        [1 / 4, 0, 0],
        [-1 / 6] * 3,
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    _four_outputs,
)


def winograd(transform: Transform, layer: Node) -> Node | None:
    params, slides, weights = layer.params, slides_of(layer.params), filter_of(layer)
    if (
        any(slide.kernel not in (1, 3) or slide.stride > 1 or slide.dilation > 1 for slide in slides)
        or params.taps == 1
    ):
        return None
    if min(params.group_input_channels, params.group_output_channels) < _FEWEST_CHANNELS or weights.shared:
        return None
    if any(example(size) < transform.tile for size in layer.source.shape[1:3]):
        return None
    down, across = (transform if slide.kernel == 3 else _NONE for slide in slides)
    rows, columns = math.ceil(example(layer.shape[1]) / down.tile), math.ceil(example(layer.shape[2]) / across.tile)
    matrices = (torch.tensor(each.filters, dtype=torch.float64) for each in (down, across))
    filters = torch.einsum("iy,jx,oyxc->ijoc", *matrices, weights.values.double()).float().contiguous()
    # Every output adds this position once, so the bias goes there.
    center = min(1, down.tile - 1), min(1, across.tile - 1)
    tile_rows = []
    for i, vertical in enumerate(down.inputs):
        strip = _transformed(layer.source, 1, vertical, down.tile, slides[0].before, rows)
        products = []
        for j, horizontal in enumerate(across.inputs):
            tiles = _transformed(strip, 2, horizontal, across.tile, slides[1].before, columns)
            product = nodes.fully_connected(tiles, nodes.constant(Weights(filters[i, j], None, weights.external_tag)))
            products.append(product.but(inputs=(*product.inputs, *layer.inputs[2:])) if (i, j) == center else product)
        tile_rows.append(nodes.concatenate(across.outputs(products), 3))
    image = nodes.concatenate(down.outputs(tile_rows), 2)
    image = nodes.reshape(image, (layer.shape[0], rows * down.tile, columns * across.tile, layer.shape[3]))
    image = nodes.narrow(nodes.narrow(image, 1, 0, layer.shape[1]), 2, 0, layer.shape[2])
    return nodes.unary(Op.Clamp, image, bounds=layer.bounds) if layer.bounds else image


def _transformed(source: Node, axis: int, row: list[float], tile: int, padding: int, count: int) -> Node:
    """One row of the input transform, applied to each of `count` tiles along the axis."""
    if tile == 1:
        return window(source, axis, -padding, count)
    used = [i for i, factor in enumerate(row) if factor]
    # Leading zeros are skipped only as far as the padding goes: any further would take a copy.
    first = min(used[0], padding)
    dilation = math.gcd(*(i - first for i in used))
    taps = row[first : used[-1] + 1 : dilation]
    slide = Slide(len(taps), tile, dilation, padding - first)
    slide = slide.but(after=max(0, (count - 1) * tile + slide.span - slide.before - example(source.shape[axis])))
    filter = torch.tensor(taps, dtype=torch.float32).reshape(replaced((1, 1, 1, 1), axis, len(taps)))  # type: ignore[arg-type]
    filter = filter.expand(-1, -1, -1, example(source.shape[3]))
    fields = window_fields(slide, Slide()) if axis == 1 else window_fields(Slide(), slide)
    result = depthwise(
        source, Weights(filter), replaced(source.shape, axis, slide.positions(source.shape[axis])), **fields
    )
    return nodes.narrow(result, axis, 0, count)
