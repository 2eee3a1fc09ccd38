"""Max pooling goes ahead of a copy or a clamp, which then have fewer pixels to work on."""

from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import example
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import CONCATENATIONS, Op

# The kernel fetches its pointers for each pixel of each part, which a narrower part would not repay.
_FEWEST_CHANNELS = 64


@rule(Op.MaxPooling2d, floats_only=True)
def pool_before_joining(node: Node, readers: Readers) -> Node | None:
    joined = node.source
    if joined.op not in CONCATENATIONS or joined.params.axis != 3 or not readers.single(joined):
        return None
    if 3 * node.count > joined.count or any(example(part.shape[3]) < _FEWEST_CHANNELS for part in joined.inputs):
        return None
    return nodes.concatenate([node.reading(part, shape=(*node.shape[:3], part.shape[3])) for part in joined.inputs], 3)


@rule(Op.MaxPooling2d, floats_only=True, breaks=Need.EXACT | Need.CONFINED)
def pool_before_clamping(node: Node, readers: Readers) -> Node | None:
    """The pooling's kernel clamps for nothing."""
    clamp = node.source
    if clamp.op is not Op.Clamp or node.bounds or not readers.single(clamp):
        return None
    is_range = clamp.bounds is not None and clamp.bounds.low < clamp.bounds.high
    return node.reading(clamp.source, bounds=clamp.bounds) if is_range else None
