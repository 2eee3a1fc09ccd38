"""Winograd's minimal filtering, F(2, 3) and F(4, 3), from XNNPACK's nodes.

Strided depthwise convolutions transform the input tiles, a matrix product multiplies each tile position, and
additions transform back. The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from xnnlower.backend.builder.windows import Slide, slides_of, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import HALF
from xnnlower.backend.ir.layers import bias_of, depthwise, filter_of, with_bias_of
from xnnlower.backend.ir.sizes import example, example_shape, largest_divisor, replaced
from xnnlower.backend.ir.weights import Weights
from xnnlower.serialization.graph import Op

_FEWEST_CHANNELS, _FEW_CHANNELS, _LONGEST_PIXEL = 16, 32, 128
# F(4, 3) magnifies the error of a float16 sum 2.3 times. Up to here, that stays within 1% of the largest result.
_MOST_HALF_CHANNELS = 24


def _add(a: Node, b: Node) -> Node:
    return nodes.binary(Op.Add, a, b)


def _subtract(a: Node, b: Node) -> Node:
    return nodes.binary(Op.Subtract, a, b)


def _times(factor: float, a: Node) -> Node:
    return nodes.with_scalar(Op.Multiply, a, factor)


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
# A factor of 4 is moved from the inputs to the filters, which keeps both within float16's range.
FOUR = Transform(
    4,
    [
        [1, 0, -5 / 4, 0, 1 / 4, 0],
        [0, -1, -1, 1 / 4, 1 / 4, 0],
        [0, 1, -1, -1 / 4, 1 / 4, 0],
        [0, -1 / 2, -1 / 4, 1 / 2, 1 / 4, 0],
        [0, 1 / 2, -1 / 4, -1 / 2, 1 / 4, 0],
        [0, 1, 0, -5 / 4, 0, 1 / 4],
    ],
    [
        [1, 0, 0],
        [-2 / 3] * 3,
        [-2 / 3, 2 / 3, -2 / 3],
        [1 / 6, 1 / 3, 2 / 3],
        [1 / 6, -1 / 3, 2 / 3],
        [0, 0, 4],
    ],
    _four_outputs,
)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    layer: Node
    down: Transform
    across: Transform

    @property
    def rows(self) -> int:
        return math.ceil(example(self.layer.shape[1]) / self.down.tile)

    @property
    def columns(self) -> int:
        return math.ceil(example(self.layer.shape[2]) / self.across.tile)

    def filters(self) -> torch.Tensor:
        """[position down, position across, output, input]."""
        matrices = (torch.tensor(each.filters, dtype=torch.float64) for each in (self.down, self.across))
        return torch.einsum("iy,jx,oyxc->ijoc", *matrices, filter_of(self.layer).values.double()).float()

    def constant(self, values: torch.Tensor) -> Node:
        filter = filter_of(self.layer)
        return nodes.constant(Weights(values.to(filter.values.dtype).contiguous(), None, filter.external_tag))

    def strips(self) -> list[Node]:
        image, padding = self.layer.source, self.layer.params.padding_top
        batch, (_, height, width, channels) = image.shape[0], example_shape(image.shape)
        if channels <= _FEW_CHANNELS:
            # The depthwise kernel fetches its pointers anew for each pixel, so several are passed off as one.
            abreast = largest_divisor(width, _LONGEST_PIXEL // channels)
            image = nodes.reshape(image, (batch, height, width // abreast, abreast * channels))
        strips = (self._transformed(image, 1, row, self.down.tile, padding, self.rows) for row in self.down.inputs)
        return [nodes.reshape(strip, (batch, self.rows, width, channels)) for strip in strips]

    def tiles(self, strip: Node) -> list[Node]:
        padding = self.layer.params.padding_left
        return [self._transformed(strip, 2, row, self.across.tile, padding, self.columns) for row in self.across.inputs]

    def _transformed(self, source: Node, axis: int, row: list[float], tile: int, padding: int, count: int) -> Node:
        """One row of the input transform, applied to each of `count` tiles along the axis."""
        if tile == 1:
            return nodes.window(source, axis, -padding, count)
        used = [i for i, factor in enumerate(row) if factor]
        # Leading zeros are skipped only as far as the padding goes: any further would take a copy.
        first = min(used[0], padding)
        dilation = math.gcd(*(i - first for i in used))
        taps = row[first : used[-1] + 1 : dilation]
        slide = Slide(len(taps), tile, dilation, padding - first)
        slide = slide.but(after=max(0, (count - 1) * tile + slide.span - slide.before - example(source.shape[axis])))
        filter = torch.tensor(taps, dtype=filter_of(self.layer).values.dtype)
        filter = filter.reshape(example_shape(replaced((1, 1, 1, 1), axis, len(taps))))
        filter = filter.expand(-1, -1, -1, example(source.shape[3]))
        fields = window_fields(slide, Slide()) if axis == 1 else window_fields(Slide(), slide)
        return nodes.narrow(depthwise(source, Weights(filter), **fields), axis, 0, count)

    def image(self, tile_rows: Sequence[Node]) -> Node:
        batch, height, width, outputs = self.layer.shape
        image = nodes.concatenate(self.down.outputs(tile_rows), 2)
        image = nodes.reshape(image, (batch, self.rows * self.down.tile, self.columns * self.across.tile, outputs))
        image = nodes.narrow(nodes.narrow(image, 1, 0, height), 2, 0, width)
        return nodes.unary(Op.Clamp, image, bounds=self.layer.bounds) if self.layer.bounds else image

    @property
    def center(self) -> tuple[int, int]:
        """Every output adds this position once, so the bias goes there."""
        return min(1, self.down.tile - 1), min(1, self.across.tile - 1)


def _tiling(transform: Transform, layer: Node) -> _Tiling | None:
    params, slides = layer.params, slides_of(layer.params)
    if params.taps == 1 or any(
        slide.kernel not in (1, 3) or slide.stride > 1 or slide.dilation > 1 for slide in slides
    ):
        return None
    if min(params.group_input_channels, params.group_output_channels) < _FEWEST_CHANNELS or filter_of(layer).shared:
        return None
    if any(example(size) < transform.tile for size in layer.source.shape[1:3]):
        return None
    return _Tiling(layer, *(transform if slide.kernel == 3 else _NONE for slide in slides))


def winograd(transform: Transform, layer: Node) -> Node | None:
    """One small product for each tile position, so that what a node writes is still in the cache for the next."""
    if (tiling := _tiling(transform, layer)) is None:
        return None
    filters, tile_rows = tiling.filters(), []
    for i, strip in enumerate(tiling.strips()):
        products = []
        for j, tiles in enumerate(tiling.tiles(strip)):
            product = nodes.fully_connected(tiles, tiling.constant(filters[i, j]))
            products.append(with_bias_of(layer, product) if (i, j) == tiling.center else product)
        tile_rows.append(nodes.concatenate(tiling.across.outputs(products), 3))
    return tiling.image(tile_rows)


def winograd_down(transform: Transform, layer: Node) -> Node | None:
    """Along the height only. With few channels, a second transform would cost more than the products that it saves."""
    (_, width), filter = slides_of(layer.params), filter_of(layer)
    if (tiling := _tiling(transform, layer)) is None or tiling.down is _NONE or tiling.across is _NONE:
        return None
    if transform is FOUR and layer.precision == HALF and layer.params.group_input_channels > _MOST_HALF_CHANNELS:
        return None
    tiling = dataclasses.replace(tiling, across=_NONE)
    matrix = torch.tensor(transform.filters, dtype=torch.float64)
    filters = torch.einsum("iy,oyxc->ioxc", matrix, filter.values.double())
    params, tile_rows = dataclasses.replace(layer.params, **window_fields(Slide(), width)), []
    for i, strip in enumerate(tiling.strips()):
        row = nodes.make(Op.Conv2d, strip, tiling.constant(filters[i].unsqueeze(1)), params=params)
        tile_rows.append(with_bias_of(layer, row) if i == tiling.center[0] else row)
    return tiling.image(tile_rows)


def batched_winograd(transform: Transform, layer: Node) -> Node | None:
    """One product for each column of tile positions. Threads share a third as many nodes, each of them larger."""
    if (tiling := _tiling(transform, layer)) is None:
        return None
    filters, positions = tiling.filters(), len(tiling.down.inputs)
    products = []
    for j, tiles in enumerate(tiling.tiles(nodes.concatenate(tiling.strips(), 0))):
        matrices = nodes.reshape(tiles, (positions, layer.shape[0] * tiling.rows * tiling.columns, tiles.shape[3]))
        products.append(nodes.batch_matmul(matrices, tiling.constant(filters[:, j]), transposed=True))
    stacked = nodes.concatenate(tiling.across.outputs(products), 2)
    shape = (layer.shape[0], tiling.rows, tiling.columns, stacked.shape[2])
    tile_rows = [nodes.reshape(nodes.narrow(stacked, 0, i, 1), shape) for i in range(positions)]
    if (bias := bias_of(layer)) is not None:
        center = tiling.center[0]
        tile_rows[center] = _add(tile_rows[center], tiling.constant(bias.repeat(tiling.across.tile)))
    return tiling.image(tile_rows)
