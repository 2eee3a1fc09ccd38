"""Convolutions for which XNNPACK has no good kernel, as layers for which it has."""

import functools

import torch

from xnnlower.backend.builder.products import linear
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import slides_of, window_fields
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import (
    MOST_DEPTHWISE_TAPS,
    depthwise,
    filter_of,
    sum_of_parts,
    with_bias_of,
)
from xnnlower.backend.ir.sizes import Varying, count_varying
from xnnlower.backend.ir.weights import Weights
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.backend.passes.simplify.copies import unwound
from xnnlower.serialization.graph import Op


@rule(Op.DepthwiseConv2d)
def split_large_depthwise(node: Node, readers: Readers) -> Node | None:
    """The sum of convolutions with a few of the filter's rows, or columns, each."""
    params, filter = node.params, filter_of(node)
    if params.taps <= MOST_DEPTHWISE_TAPS or params.group_output_channels != 1 or node.type != FLOAT:
        return None
    if params.groups < 4:
        return None
    if filter.scales is not None:
        # An integer kernel would round each part to 8 bits. In float it is still far faster than unsplit.
        filter = Weights(filter.real(), None, filter.external_tag)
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
        if isinstance(size, int) and size + min(before, 0) + min(after, 0) <= 0:
            continue  # These rows only ever meet padding.
        if isinstance(size, Varying) and before < 0:
            # A short input would not outlast the cut without its padding.
            source, size, after = nodes.pad_axis(source, axis, 0, after), size + after, 0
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
