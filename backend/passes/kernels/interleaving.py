"""NEON transposes in tiles, and falls back on a slow path for every tile that a short axis does not fill."""

import math

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import count_varying, example_shape
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op

_SHORT, _LONG = 2, 16


@rule(Op.StaticTranspose)
def interleave_through_rows(node: Node, readers: Readers) -> Node | None:
    """A channel shuffle, as two transposes that each exchange a long axis with the pixels."""
    last = node.rank - 1
    if node.rank < 3 or count_varying(node.shape) or node.params.perm != (*range(last - 1), last, last - 1):
        return None
    *outer, first, second = example_shape(node.source.shape)
    pixels = math.prod(outer)
    if min(first, second) > _SHORT or min(pixels, max(first, second)) < _LONG:
        return None
    if first < second:
        columns = nodes.transpose(nodes.reshape(node.source, (pixels, first, second)), (2, 1, 0))
        result = nodes.transpose(nodes.reshape(columns, (first * second, pixels)), (1, 0))
    else:
        columns = nodes.transpose(nodes.reshape(node.source, (pixels, first * second)), (1, 0))
        result = nodes.transpose(nodes.reshape(columns, (first, second, pixels)), (2, 1, 0))
    return nodes.reshape(result, node.shape)


def pattern(node: Node) -> list[Node] | None:
    return [node] if interleave_through_rows.tried_on(node, Readers()) else None


VARIANTS = {"direct": [], "through rows": [interleave_through_rows]}
