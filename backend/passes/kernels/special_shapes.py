"""Gives special shapes the node that XNNPACK runs fastest on every CPU."""

import torch

from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF
from xnnlower.backend.ir.layers import (
    averaging_convolution,
    bias_of,
    channel_operand,
    depthwise,
    filter_of,
    with_weights,
)
from xnnlower.backend.ir.sizes import Varying, example, product
from xnnlower.backend.ir.weights import SMALL, Weights, all_finite
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op

_FEWEST_PAIRS = 32


@rule(Op.AvgPooling2d, breaks=Need.EXACT | Need.CONFINED)
def average_padded_image_by_convolution(node: Node, readers: Readers) -> Node | None:
    """A convolution pads with zeros for nothing, where pooling needs a padded copy."""
    padding = node.source
    return averaging_convolution(node) if padding.op is Op.StaticConstantPad and node.shape[3] != 1 else None


@rule(Op.Add, breaks=Need.EXACT | Need.CONFINED)
def scale_and_shift_in_one_pass(node: Node, readers: Readers) -> Node | None:
    """A 1x1 depthwise convolution multiplies, adds and clamps at once."""
    scaling = node.source
    if node.rank != 4 or not readers.single(scaling) or example(node.shape[3]) < 8 or node.precision == HALF:
        return None
    shift, scale = channel_operand(node, Op.Add), channel_operand(scaling, Op.Multiply)
    if shift is None or scale is None:
        return None
    filter = Weights(scale.reshape(1, 1, 1, -1), None, scaling.inputs[1].params.external_tag)
    return with_weights(depthwise(scaling.source, filter), filter, shift)


@rule(Op.GlobalAvgPooling2d)
def average_last_axis_by_linear(node: Node, readers: Readers) -> Node | None:
    """With nothing inside the reduced axes, the mean's kernel adds one element at a time."""
    source = node.source
    length = product(source.shape[-3:-1])
    if node.type != FLOAT or source.shape[-1] != 1 or isinstance(length, Varying) or not 1 < length <= SMALL:
        return None
    rows = (*source.shape[:-3], length)
    if source.op is Op.StaticReshape and source.source.shape[-1:] == (length,):
        rows = source.source.shape
    if not (nodes.can_reshape(source.shape, rows) and nodes.can_reshape((*rows[:-1], 1), node.shape)):
        return None
    shares = nodes.constant(torch.full((1, length), 1 / length))
    return nodes.reshape(nodes.fully_connected(nodes.reshape(source, rows), shares), node.shape)


@rule(Op.Softmax, breaks=Need.EXACT)
def softmax_of_two_by_sigmoid(node: Node, readers: Readers) -> Node | None:
    """Softmax calls three kernels for each row, however short."""
    if node.shape[-1] != 2 or node.type != FLOAT or node.count < _FEWEST_PAIRS * 2:
        return None
    layer, signs = node.source, torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    if layer.op is Op.FullyConnected and readers.single(layer) and _gives_plain_scores(layer):
        filter, bias = filter_of(layer), bias_of(layer)
        differences = Weights(signs @ filter.real(), None, filter.external_tag)
        return nodes.unary(Op.Sigmoid, with_weights(layer, differences, None if bias is None else signs @ bias))
    return nodes.unary(Op.Sigmoid, nodes.fully_connected(layer, nodes.constant(signs)))


def _gives_plain_scores(layer: Node) -> bool:
    """Whether its weights can take the differences in."""
    filter, bias = filter_of(layer), bias_of(layer)
    is_finite = all_finite(filter.real()) and (bias is None or all_finite(bias))
    return (
        is_finite
        and layer.source.type == FLOAT
        and not (layer.bounds or layer.needs & Need.EXACT or filter.scales is not None)
    )
