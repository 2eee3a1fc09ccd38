"""Gives special shapes the node that XNNPACK runs fastest on every CPU."""

from __future__ import annotations

import functools

import torch

from xnnlower.backend.builder.products import linear
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import slides_of, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF
from xnnlower.backend.ir.layers import (
    MOST_DEPTHWISE_TAPS,
    OUTPUT_TILE,
    averaging_convolution,
    channel_operand,
    depthwise,
    filter_of,
    sum_of_parts,
    with_bias_of,
    with_padded_outputs,
    with_weights,
)
from xnnlower.backend.ir.sizes import Varying, count_varying, example, example_shape, product
from xnnlower.backend.ir.weights import SMALL, Weights
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.backend.passes.simplify.copies import unwound
from xnnlower.serialization.graph import Op

_FEWEST_PAIRS = 32


@rule(Op.AvgPooling2d)
def average_padded_image_by_convolution(node: Node, readers: Readers) -> Node | None:
    """A convolution pads with zeros for nothing, where pooling needs a padded copy."""
    padding = node.source
    return averaging_convolution(node) if padding.op is Op.StaticConstantPad and node.shape[3] != 1 else None


@rule(Op.Add)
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


@rule(Op.DepthwiseConv2d)
def split_large_depthwise(node: Node, readers: Readers) -> Node | None:
    """The sum of convolutions with a few of the filter's rows, or columns, each."""
    params, filter = node.params, filter_of(node)
    if params.taps <= MOST_DEPTHWISE_TAPS or params.group_output_channels != 1 or node.type != FLOAT:
        return None
    if filter.scales is not None or params.groups < 4:
        return None
    slides = list(slides_of(params))
    axis = 1 if params.kernel_height > 1 else 2
    slide, across = slides[axis - 1], params.taps // slides[axis - 1].kernel
    step = max(1, MOST_DEPTHWISE_TAPS // across)
    parts = []
    for first in range(0, slide.kernel, step):
        count = min(step, slide.kernel - first)
        before = slide.before - first * slide.dilation
        after = slide.after - (slide.kernel - first - count) * slide.dilation
        source, size = node.source, node.source.shape[axis]
        if after < 0 and isinstance(size, Varying):
            return None
        if example(size) + min(before, 0) + min(after, 0) <= 0:
            continue  # These rows only ever meet padding.
        source = nodes.narrow(source, axis, max(-before, 0), size + min(before, 0) + min(after, 0))
        slides[axis - 1] = slide.but(kernel=count, before=max(before, 0), after=max(after, 0))
        rows = filter.moved(functools.partial(torch.narrow, dim=axis, start=first, length=count))
        parts.append(depthwise(source, rows, **window_fields(*slides)))
    return sum_of_parts(parts, node) if parts else None


@rule(Op.Conv2d)
def embed_patches_by_linear(node: Node, readers: Readers) -> Node | None:
    """Windows that tile the image are rows of a matrix, one transpose away."""
    params, source = node.params, node.source
    height, width = slides_of(params)
    tiles = all(slide.kernel == slide.stride and slide.dilation == 1 for slide in (height, width))
    if not tiles or params.has_padding or params.groups > 1 or count_varying(source.shape) > 1:
        return None
    batch, rows, columns, outputs = node.shape
    if (rows * height.kernel, columns * width.kernel) != source.shape[1:3]:
        return None
    # Reading an NCHW input as it lies saves its transpose.
    image = unwound(source, readers)[0] if readers.single(source) else Tensor.of(source)
    patches = image.reshape((batch, rows, height.kernel, columns, width.kernel, source.shape[3]))
    length = params.taps * params.group_input_channels
    patches = patches.permute((0, 1, 3, 2, 4, 5)).reshape((batch, rows, columns, length))
    result = linear(patches, Tensor.of(node.inputs[1]).reshape((outputs, length)))
    result = result.over(with_bias_of(node, result.node).but(bounds=node.bounds))
    return result.contiguous()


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


@rule(Op.Softmax)
def softmax_of_two_by_sigmoid(node: Node, readers: Readers) -> Node | None:
    """Softmax calls three kernels for each row, however short."""
    if node.shape[-1] != 2 or node.type != FLOAT or node.count < _FEWEST_PAIRS * 2:
        return None
    differences = nodes.fully_connected(node.source, nodes.constant(torch.tensor([[1.0, -1.0], [-1.0, 1.0]])))
    return nodes.unary(Op.Sigmoid, differences)


@rule(Op.FullyConnected)
def avoid_narrow_kernel(node: Node, readers: Readers) -> Node | None:
    """If its last tile would waste over 1% of the outputs, XNNPACK runs the whole linear on a kernel 2 to 4 wide.

    Tiles are 8 wide on Arm and 16 with AVX2. Only what is slow on both is padded here, and the rest by tuning.
    """
    outputs, inputs = example_shape(node.inputs[1].shape)
    is_slow = 100 * (-outputs % 8) > outputs and outputs > 2 * OUTPUT_TILE
    return with_padded_outputs(node) if is_slow and inputs >= 16 and node.count >= 8 * outputs else None


# These see layers while all are float32, so that quantized and float16 layers gain too.
SPLITTING_RULES = [embed_patches_by_linear, split_large_depthwise]
SLOW_SHAPE_RULES = [average_last_axis_by_linear, softmax_of_two_by_sigmoid, avoid_narrow_kernel]
RULES = [average_padded_image_by_convolution, scale_and_shift_in_one_pass, *SLOW_SHAPE_RULES]
