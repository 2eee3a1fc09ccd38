"""XNNPACK's pad calls a kernel for each stretch of the last axis, even if only an outer axis grows."""

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import count_varying, example, product
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op

# Beside a longer stretch, a call costs less than the copies that the reshapes may make.
_LONGEST_STRETCH = 128
_FEWEST_STRETCHES = 64


@rule(Op.StaticConstantPad)
def pad_whole_rows(node: Node, readers: Readers) -> Node | None:
    """The innermost padded axis is merged with those inside it."""
    source, before, after = node.source, node.params.pre_paddings, node.params.post_paddings
    axis = max(i for i in range(node.rank) if before[i] or after[i])
    if axis == node.rank - 1 or count_varying(node.shape) > 1 or count_varying(node.shape[axis:]):
        return None
    stretch = example(product(node.shape[axis + 1 :]))
    if stretch > _LONGEST_STRETCH or node.count < _FEWEST_STRETCHES * stretch:
        return None
    rows = nodes.reshape(source, (*source.shape[:axis], source.shape[axis] * stretch))
    before, after = ([*side[:axis], side[axis] * stretch] for side in (before, after))
    return nodes.reshape(nodes.pad(rows, before, after, node.params.padding_value), node.shape)
