"""What a node makes XNNPACK's kernels do, counted in the steps that a cost model has prices for."""

import math
import operator
from collections.abc import Iterable

from xnnlower.backend.cpus import Kernels, Tiles, Work
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.layers import DEPTHWISE_TAPS
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.serialization.graph import CONCATENATIONS, TRANSIENT_TABLE, Datatype, Op
from xnnlower.serialization.memory import table_bytes, value_bytes

_TRANSPOSED_TILE = 8
# A tensor beyond the first does not stay in a core's own cache, and one beyond the second in none.
_OWN_CACHE, LAST_CACHE = 2**18, 6 * 2**20
_TASK_BYTES = 2**14  # What XNNPACK gives a thread of an elementwise node or a concatenation, at the least.


def cost_of(nodes: Iterable[Node], kernels: Kernels, threads: int = 1) -> float:
    return sum(sum(map(operator.mul, work_of(node, kernels.tiles, threads), kernels.prices)) for node in nodes)


def work_of(node: Node, tiles: Tiles, threads: int = 1) -> Work:
    """That of the thread which gets most."""
    if isinstance(node.op, Virtual) or node.op is Op.StaticReshape:
        return Work()
    size = _size(node)
    table = table_bytes(node, example_shape(node.shape)) if node.flags & TRANSIENT_TABLE else 0
    work = _steps(node, tiles)._replace(
        uncached_byte=size * (size > _OWN_CACHE), distant_byte=max(size - LAST_CACHE, 0), table_byte=table
    )
    if threads == 1:
        return work._replace(node=1)
    if (tasks := tasks_of(node, tiles)) == 1:
        return work._replace(node=1, gathered_byte=size * (1 - 1 / threads))
    share = math.ceil(tasks / threads) / tasks
    calls = len(node.inputs) if node.op in CONCATENATIONS else 1
    return Work(*(count * share for count in work))._replace(node=1, barrier=calls, shared_byte=size * share)


def tasks_of(node: Node, tiles: Tiles) -> int:
    """The parts into which XNNPACK splits a node for its threads."""
    shape = example_shape(node.shape)
    match node.op:
        case Op.FullyConnected | Op.Conv2d | Op.ConvTranspose2d | Op.BatchMatrixMultiply:
            return math.ceil(math.prod(shape[:-1]) / tiles.rows) * math.ceil(shape[-1] / tiles.columns)
        case Op.DepthwiseConv2d | Op.MaxPooling2d | Op.AvgPooling2d:
            return shape[0] * shape[1]
        case Op.Softmax:
            return math.prod(shape[:-1])
        case Op.StaticSlice | Op.StaticConstantPad:  # One for each stretch, so a slice of whole rows is one copy.
            return _stretches(node)
    calls = len(node.inputs) if node.op in CONCATENATIONS else 1
    return math.ceil(max(_size(node), _size(node.source)) / calls / _TASK_BYTES)


def _size(node: Node) -> int:
    return value_bytes(example_shape(node.shape), node.type.datatype)


def _stretches(copy: Node) -> int:
    changed = max((axis for axis in range(copy.rank) if copy.shape[axis] != copy.source.shape[axis]), default=0)
    outer = min(changed + 1, copy.rank - 1) if copy.op is Op.StaticConstantPad else changed
    return math.prod(example_shape(copy.shape[:outer]))


def _steps(node: Node, tiles: Tiles) -> Work:
    shape, size = example_shape(node.shape), _size(node)
    match node.op:
        case Op.FullyConnected | Op.Conv2d | Op.ConvTranspose2d | Op.BatchMatrixMultiply:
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
        case Op.StaticConstantPad:
            return Work(copied_byte=size, padded_stretch=_stretches(node))
        case op if op is Op.StaticSlice or op in CONCATENATIONS:
            return Work(copied_byte=size, copied_stretch=_stretches(node) * len(node.inputs))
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
    if window := node.params:
        spread = window.stride_height * window.stride_width if node.op is Op.ConvTranspose2d else 1
        taps = window.taps / spread / window.groups
        return Work(product_tile=count, convolution_tap=count * taps, convolution_step=steps * taps)
    is_narrow = node.type.datatype is Datatype.FP32 and 100 * (-columns % tiles.columns) > columns
    return Work(product_tile=count, **{"narrow_step" if is_narrow else "product_step": steps})
