"""Fills up the last tile of a linear's outputs, and cuts the filling off again."""

import dataclasses

from torch.nn import functional

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import OUTPUT_TILE, bias_of, filter_of, with_padded_outputs, with_weights
from xnnlower.backend.ir.sizes import example, example_shape
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op

_NEON_TILE = 8


def _meets_narrow_kernel(layer: Node) -> bool:
    """If its last tile would waste over 1% of the outputs, XNNPACK runs the whole linear on a kernel 2 to 4 wide.

    Tiles are 8 wide on Arm and 16 with AVX2. This is what is slow on both, and the cost model finds the rest.
    """
    outputs, inputs = example_shape(layer.inputs[1].shape)
    is_slow = 100 * (-outputs % _NEON_TILE) > outputs and outputs > 2 * OUTPUT_TILE
    return is_slow and inputs >= 16 and layer.count >= 8 * outputs


@rule(Op.FullyConnected)
def avoid_narrow_kernel(node: Node, readers: Readers) -> Node | None:
    return with_padded_outputs(node) if _meets_narrow_kernel(node) else None


@rule(Op.FullyConnected)
def fill_last_neon_tile(node: Node, readers: Readers) -> Node | None:
    return with_padded_outputs(node, _NEON_TILE) if _meets_narrow_kernel(node) else None


@rule(Op.DepthwiseConv2d, floats_only=True)
def cut_channels_after_striding(node: Node, readers: Readers) -> Node | None:
    """A strided layer leaves fewer pixels to copy, and a few more channels cost it little."""
    cut, filter, bias = node.source, filter_of(node), bias_of(node)
    if cut.op is not Op.StaticSlice or any(cut.params.offsets) or not readers.single(cut):
        return None
    whole, channels = cut.source, example(node.shape[3])
    extra = example(whole.shape[3]) - channels
    if whole.op is not Op.FullyConnected or whole.shape[:3] != cut.shape[:3] or cut.shape[3] != channels:
        return None
    if extra >= OUTPUT_TILE or 2 * node.count > cut.count or filter.scales is not None or filter.shared:
        return None
    params = dataclasses.replace(node.params, groups=channels + extra)
    wider = node.reading(whole, params=params, shape=(*node.shape[:3], channels + extra))
    filter = filter.moved(lambda values: functional.pad(values, (0, extra)))
    wider = with_weights(wider, filter, None if bias is None else functional.pad(bias, (0, extra)))
    return nodes.narrow(wider, 3, 0, channels)
