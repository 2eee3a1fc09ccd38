"""Folds scales, shifts and padding into the linear or convolution beside them."""

import dataclasses

from xnnlower.backend.builder.windows import slides_of, window_fields
from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import bias_of, channel_operand, filter_of, finished, output_axis, with_weights
from xnnlower.backend.ir.sizes import replaced
from xnnlower.backend.ir.weights import all_finite
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import WEIGHTED, Op


def _is_open(node: Node, readers: Readers) -> bool:
    return node.op in WEIGHTED and node.bounds is None and node.type == FLOAT and readers.single(node)


@rule(Op.Add)
def fold_shift_into_bias(node: Node, readers: Readers) -> Node | None:
    layer = node.source
    if not _is_open(layer, readers) or (shift := channel_operand(node, Op.Add)) is None:
        return None
    bias = bias_of(layer)
    return with_weights(layer, filter_of(layer), shift if bias is None else bias + shift, node)


@rule(Op.Multiply, breaks=Need.EXACT)
def fold_scale_into_filter(node: Node, readers: Readers) -> Node | None:
    layer = node.source
    if not _is_open(layer, readers) or (scale := channel_operand(node, Op.Multiply)) is None:
        return None
    shape = [-1 if axis == output_axis(layer) else 1 for axis in range(layer.inputs[1].rank)]
    filter, bias = filter_of(layer).scaled(scale.reshape(shape)), bias_of(layer)
    bias = None if bias is None else bias * scale
    return with_weights(layer, filter, bias, node) if filter and (bias is None or all_finite(bias)) else None


@rule(Op.FullyConnected, breaks=Need.EXACT)
def fold_affine_into_next_filter(node: Node, readers: Readers) -> Node | None:
    """A norm's scale and shift, where only linears read them.

    A shift alone is left: it may cancel a large mean, which the filter would then amplify.
    """
    affine = node.source
    shift = channel_operand(affine, Op.Add)
    product = affine if shift is None else affine.source
    scale = channel_operand(product, Op.Multiply)
    if scale is None or filter_of(node).scales is not None:
        return None
    if shift is not None and Need.ZEROS in product.needs:
        return None  # The shift may cancel to exact zeros, and would not as a bias.
    if not readers.all(affine, lambda reader: reader.op is Op.FullyConnected):
        return None
    filter, bias = filter_of(node).scaled(scale[None]), bias_of(node)
    if filter is None or not (product is affine or readers.single(product)):
        return None
    if shift is not None:
        bias = filter_of(node).real() @ shift + (0 if bias is None else bias)
    return (
        with_weights(node.reading(product.source), filter, bias, affine) if bias is None or all_finite(bias) else None
    )


@rule(Op.Conv2d, Op.DepthwiseConv2d)
def fold_padding_into_convolution(node: Node, readers: Readers) -> Node | None:
    padding = node.source
    if not _is_spatial_zero_padding(padding):
        return None
    before, after = padding.params.pre_paddings, padding.params.post_paddings
    height, width = (
        slide.but(before=slide.before + before[axis], after=slide.after + after[axis])
        for axis, slide in enumerate(slides_of(node.params), 1)
    )
    return node.reading(padding.source, params=dataclasses.replace(node.params, **window_fields(height, width)))


def _is_spatial_zero_padding(node: Node) -> bool:
    if node.op is not Op.StaticConstantPad or node.rank != 4 or node.params.padding_value != 0:
        return False
    return (node.shape[0], node.shape[3]) == (node.source.shape[0], node.source.shape[3])


@rule(Op.AvgPooling2d, breaks=Need.EXACT | Need.CONFINED)
def pool_before_linear(node: Node, readers: Readers) -> Node | None:
    """Averaging commutes with a 1x1 convolution, which then has fewer pixels to work on."""
    layer = node.source
    if layer.op is not Op.FullyConnected or not _is_open(layer, readers) or 2 * node.count > layer.count:
        return None
    if node.bounds or filter_of(layer).scales is not None:
        return None
    pooled = node.reading(layer.source, shape=replaced(node.shape, 3, layer.source.shape[3]))
    return layer.reading(pooled, shape=node.shape)


@rule(Op.FullyConnected, breaks=Need.EXACT | Need.CONFINED)
def narrow_channels_before_pooling(node: Node, readers: Readers) -> Node | None:
    """Where averaging keeps the image's size, it is cheaper after a 1x1 convolution that drops channels."""
    pooling = node.source
    if (
        pooling.op is not Op.AvgPooling2d
        or pooling.bounds
        or not readers.single(pooling)
        or 2 * node.count > pooling.count
    ):
        return None
    padding = pooling.source if _is_spatial_zero_padding(pooling.source) else None
    image = (padding or pooling).source
    if image.shape != pooling.shape or filter_of(node).scales is not None:
        return None
    result = node.but(inputs=(image, node.inputs[1]), bounds=None)
    if padding:
        result = nodes.pad(result, padding.params.pre_paddings, padding.params.post_paddings)
    return finished(pooling.reading(result, shape=node.shape), node)
