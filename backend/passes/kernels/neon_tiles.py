"""NEON's float32 tile of outputs is half as wide as AVX2's."""

from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import with_padded_outputs
from xnnlower.backend.passes.kernels.special_shapes import NEON_TILE, meets_narrow_kernel
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op


@rule(Op.FullyConnected)
def fill_last_neon_tile(node: Node, readers: Readers) -> Node | None:
    return with_padded_outputs(node, NEON_TILE) if meets_narrow_kernel(node) else None
