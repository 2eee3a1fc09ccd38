"""XNNPACK's kernels run along the last axis. At a model's ends that holds three colours or a few classes."""

import math

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.sizes import count_varying, example, example_shape, largest_divisor, product
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import BINARY, Op, Resize

_NARROW, _MANY_PIXELS, _LONGEST_TILE = 8, 1024, 256
_LEAST_GROWTH = 2


@rule(*BINARY, floats_only=True)
def tile_narrow_constant(node: Node, readers: Readers) -> Node | None:
    """A kernel is called for each pixel, unless the constant is repeated to span many."""
    image, operand = node.inputs
    if operand.op is not Virtual.CONSTANT or image.shape != node.shape or count_varying(node.shape) > 1:
        return None
    if (
        not 1 < operand.count < _NARROW
        or operand.shape[-1] != operand.count
        or node.count < _MANY_PIXELS * operand.count
    ):
        return None
    pixels = math.prod(size for size in node.shape[:-1] if isinstance(size, int))
    times = largest_divisor(pixels, _LONGEST_TILE)
    if times * operand.count < 4 * _NARROW:
        return None
    row = operand.params.moved(lambda values: values.flatten().repeat(times))
    rows = nodes.reshape(image, (product(node.shape[:-1]) // times, times * operand.count))
    return nodes.reshape(node.but(inputs=(rows, nodes.constant(row, operand.type)), shape=rows.shape), node.shape)


@rule(Op.StaticTranspose)
def enlarge_rows_after_transposing(node: Node, readers: Readers) -> Node | None:
    """Class scores are enlarged and then wanted plane by plane. Enlarging the height last leaves less to transpose."""
    resized = node.source.source if node.source.op is Op.StaticReshape else node.source
    if resized.op is not Op.StaticResizeBilinear2D or not (readers.single(resized) and readers.single(node.source)):
        return None
    if resized.type != FLOAT or count_varying((*resized.source.shape[1:], resized.shape[3])):
        return None
    batch, (_, height, width, channels), rows = resized.shape[0], example_shape(resized.shape), resized.source.shape[1]
    if height < _LEAST_GROWTH * example(rows) or width < 2 * _NARROW or not _only_separates_planes(node, resized):
        return None
    wide = nodes.make(resized.op, resized.source, params=Resize(example(rows), width), flags=resized.flags)
    planes = nodes.reshape(nodes.transpose(wide, (0, 3, 1, 2)), (batch * channels, rows, 1, width))
    tall = nodes.make(resized.op, planes, params=Resize(height, 1), flags=resized.flags)
    return nodes.reshape(tall, node.shape)


def _only_separates_planes(transpose: Node, image: Node) -> bool:
    """Whether it lays [batch, height, width, channels] out as [batch, channels, height, width]."""
    source, perm = transpose.source, list(transpose.params.perm)
    if source.shape[-1] != image.shape[3]:
        return False
    at = perm.index(source.rank - 1)
    keeps_order = [axis for axis in perm[:at] + perm[at + 1 :] if source.shape[axis] != 1]
    return keeps_order == sorted(keeps_order) and product(transpose.shape[:at]) == image.shape[0]
