"""Keeps layers on the kernels that use Arm's 8-bit matrix instructions."""

import dataclasses

from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import filter_of, fits_int4, with_filter
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op, PerTensor


@rule(Op.FullyConnected)
def keep_static_filter_in_8_bits(node: Node, readers: Readers) -> Node | None:
    """With static activations, a 4-bit filter has only a dot-product kernel."""
    filter = filter_of(node)
    if not isinstance(node.type.quantization, PerTensor) or filter.stays_wide or not fits_int4(filter):
        return None
    return with_filter(node, dataclasses.replace(filter, stays_wide=True))
