"""What a node makes XNNPACK's kernels do, counted in the steps that a cost model has prices for."""

import math
import operator

from xnnlower.backend.cpus import Kernels, Tiles, Work
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.layers import DEPTHWISE_TAPS
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.serialization.graph import CONCATENATIONS, Datatype, Op

_BYTES = {Datatype.FP32: 4, Datatype.FP16: 2}
_TRANSPOSED_TILE = 8
# A tensor beyond this does not stay in a core's own cache.
_CACHED_BYTES = 2**18


def cost_of(result: Node, kernels: Kernels) -> float:
    """Of all the nodes that the result is computed from."""
    return sum(sum(map(operator.mul, work_of(node, kernels.tiles), kernels.prices)) for node in in_order([result]))


def work_of(node: Node, tiles: Tiles) -> Work:
    if isinstance(node.op, Virtual) or node.op is Op.StaticReshape:
        return Work()
    size = _size(node)
    return _steps(node, tiles)._replace(node=1, uncached_byte=size * (size > _CACHED_BYTES))


def _size(node: Node) -> int:
    return node.count * _BYTES.get(node.type.datatype, 1)


def _steps(node: Node, tiles: Tiles) -> Work:
    shape, size = example_shape(node.shape), _size(node)
    match node.op:
        case Op.FullyConnected | Op.Conv2d | Op.BatchMatrixMultiply:
            return _product(node, tiles)._replace(filter_byte=_size(node.inputs[1]))
        case Op.DepthwiseConv2d:
            taps = next((taps for taps in DEPTHWISE_TAPS if taps >= node.params.taps), node.params.taps)
            pixels = math.prod(shape[:3])
            count = pixels * math.ceil(shape[3] / tiles.channels)
            return Work(depthwise_pixel=pixels * taps, depthwise_step=count * taps, depthwise_tile=count)
        case Op.StaticTranspose if node.params.perm[-1] != node.rank - 1:
            width = min(shape[-1], example_shape(node.source.shape)[-1])
            is_ragged = width < 4 * _TRANSPOSED_TILE and width % _TRANSPOSED_TILE != 0
            return Work(transposed_element=node.count, interleaved_row=node.count / width * is_ragged)
        case Op.StaticTranspose:
            return Work(copied_byte=size, copied_stretch=node.count / shape[-1])
        case op if op in (Op.StaticSlice, Op.StaticConstantPad, *CONCATENATIONS):
            changed = max(axis for axis in range(node.rank) if node.shape[axis] != node.source.shape[axis])
            if op is Op.StaticConstantPad:
                return Work(copied_byte=size, padded_stretch=math.prod(shape[: min(changed + 1, node.rank - 1)]))
            return Work(copied_byte=size, copied_stretch=math.prod(shape[:changed]) * len(node.inputs))
    return Work(computed_byte=size)


def _product(node: Node, tiles: Tiles) -> Work:
    *outer, rows, columns = example_shape((1, *node.shape))
    if node.op is not Op.BatchMatrixMultiply:
        outer, rows = [], rows * math.prod(outer)
    across: float = math.ceil(columns / tiles.columns)
    if tiles.halves and (node.op is Op.FullyConnected or columns < tiles.columns):
        across = math.ceil(2 * columns / tiles.columns) / 2
    count = math.prod(outer) * math.ceil(rows / tiles.rows) * across
    steps = count * math.ceil(example_shape(node.source.shape)[-1] / tiles.depth) * tiles.depth
    if node.op is Op.Conv2d:
        taps = node.params.taps
        return Work(product_tile=count, convolution_tap=count * taps, convolution_step=steps * taps)
    is_narrow = node.type.datatype is Datatype.FP32 and 100 * (-columns % tiles.columns) > columns
    return Work(product_tile=count, **{"narrow_step" if is_narrow else "product_step": steps})
