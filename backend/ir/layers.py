"""A node's constant operands, and linears and convolutions rebuilt with others."""

import dataclasses
import functools
from collections.abc import Container, Sequence

import torch
from torch.nn import functional

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.sizes import Varying, example, example_shape, planned, replaced
from xnnlower.backend.ir.weights import Weights, all_finite
from xnnlower.serialization.graph import Convolution, Op

# XNNPACK's depthwise kernels end here, on Arm too. Larger filters run as one tiny convolution for each channel.
DEPTHWISE_TAPS = (3, 4, 9, 25)
MOST_DEPTHWISE_TAPS = DEPTHWISE_TAPS[-1]
OUTPUT_TILE = 16


def constant_of(node: Node) -> torch.Tensor | None:
    return node.params.real() if node.op is Virtual.CONSTANT else None


def scalar_of(node: Node) -> float | None:
    return node.params.real().item() if node.op is Virtual.CONSTANT and node.count == 1 else None


def channel_operand(node: Node, op: Op) -> torch.Tensor | None:
    """For `op(x, constant)` with one finite constant for each index of the last axis, those constants."""
    if node.op is not op or node.type != FLOAT or node.source.shape != node.shape or not node.rank:
        return None
    operand, channels = node.inputs[1], node.shape[-1]
    if operand.op is not Virtual.CONSTANT or not isinstance(channels, int) or any(n != 1 for n in operand.shape[:-1]):
        return None
    values = operand.params.real().reshape(-1).expand(channels)
    return values if all_finite(values) else None


def fits_int4(filter: Weights) -> bool:
    low, high = torch.aminmax(filter.values)
    return filter.values.dim() == 2 and filter.values.shape[1] % 2 == 0 and bool(low >= -8 and high <= 7)


def behind(node: Node, ops: Container[Op | Virtual] = (Op.StaticReshape, Op.StaticTranspose)) -> Node:
    """The first node on the way back that is none of these."""
    while node.op in ops:
        node = node.source
    return node


def filter_of(node: Node) -> Weights:
    return node.inputs[1].params


def bias_of(node: Node) -> torch.Tensor | None:
    return node.inputs[2].params.real() if len(node.inputs) > 2 else None


def output_axis(node: Node) -> int:
    """The filter's axis of output channels."""
    return 3 if node.op is Op.DepthwiseConv2d else 0


def channel_scales(layer: Node) -> torch.Tensor | None:
    """One scale for each output channel, if the filter is quantized that way or per tensor."""
    filter, axis = filter_of(layer), output_axis(layer)
    channels = filter.values.shape[axis]
    if filter.scales is None or filter.scales.numel() != filter.scales.shape[axis]:
        return None
    return filter.scales.flatten().repeat_interleave(channels // filter.scales.numel())


def is_widening(node: Node) -> bool:
    return node.op is Op.Convert and node.type == FLOAT


def with_filter(layer: Node, filter: Weights) -> Node:
    return layer.but(inputs=(layer.source, nodes.constant(filter), *layer.inputs[2:]))


def with_weights(node: Node, filter: Weights, bias: torch.Tensor | None, folded: Node | None = None) -> Node:
    biases = () if bias is None else (nodes.constant(Weights(bias.contiguous(), None, filter.external_tag)),)
    origins = node.origins + (folded.origins if folded else ())
    return node.but(inputs=(node.source, nodes.constant(filter), *biases), origins=origins)


def sum_of_parts(parts: Sequence[Node], layer: Node) -> Node:
    """`layer`, from layers that each have a part of its filter and neither its bias nor its bounds."""
    total = functools.reduce(functools.partial(nodes.binary, Op.Add), parts[1:], with_bias_of(layer, parts[0]))
    return finished(total, layer.but(inputs=layer.inputs[:2]))


def finished(result: Node, layer: Node) -> Node:
    """`result` with the bias and bounds of `layer`, as nodes of their own."""
    if len(layer.inputs) > 2:
        result = nodes.binary(Op.Add, result, layer.inputs[2])
    return nodes.unary(Op.Clamp, result, bounds=layer.bounds) if layer.bounds else result


def depthwise(source: Node, filter: Weights, **window: int) -> Node:
    params = Convolution(**window, groups=filter.values.shape[3], group_input_channels=1, group_output_channels=1)
    return nodes.make(Op.DepthwiseConv2d, source, nodes.constant(filter), params=params)


def sampled(image: Node, axis: int, start: int, step: int, dropped: int) -> Node:
    """Every `step`th row or column from `start`, up to `dropped` before the end. Negative numbers reach into zeros.

    This follows a dynamic size. The filter's outer taps lie so far away that they only ever meet padding.
    """
    reach = planned(image.shape[axis]) + abs(start) + abs(dropped)
    taps = torch.tensor([0.0, 1.0, 0.0]).view(example_shape(replaced((1, 1, 1, 1), axis, 3)))
    name, before, after = ("height", "top", "bottom") if axis == 1 else ("width", "left", "right")
    window = {"kernel_height": 1, "kernel_width": 1, f"kernel_{name}": 3, f"stride_{name}": step}
    window |= {f"dilation_{name}": reach, f"padding_{before}": reach - start, f"padding_{after}": reach - dropped}
    return depthwise(image, Weights(taps.expand(-1, -1, -1, example(image.shape[3]))), **window)


def averaging_convolution(pooling: Node, quantized: bool = False) -> Node | None:
    """Average pooling without padding of its own, as a depthwise convolution."""
    window, channels = pooling.params, pooling.shape[3]
    if window.has_padding or window.taps > MOST_DEPTHWISE_TAPS or isinstance(channels, Varying):
        return None
    ones = torch.ones(1, window.kernel_height, window.kernel_width, channels)
    share = torch.full((1, 1, 1, 1), 1 / window.taps)
    filter = Weights(ones.to(torch.int8), share) if quantized else Weights(ones * share)
    return depthwise(pooling.source, filter, **dataclasses.asdict(window)).but(bounds=pooling.bounds)


def with_padded_outputs(layer: Node, tile: int = OUTPUT_TILE) -> Node | None:
    """A linear with zero rows added up to whole tiles of outputs, and its result cut back."""
    filter, outputs = filter_of(layer), example(layer.shape[-1])
    extra = -outputs % tile
    if not extra or filter.scales is not None or filter.shared or layer.type != FLOAT:
        return None
    bias = bias_of(layer)
    wider = layer.but(shape=(*layer.shape[:-1], outputs + extra))
    filter = filter.moved(lambda values: functional.pad(values, (0, 0, 0, extra)))
    wider = with_weights(wider, filter, None if bias is None else functional.pad(bias, (0, extra)))
    return nodes.narrow(wider, layer.rank - 1, 0, outputs)


def with_bias_of(layer: Node, product: Node) -> Node:
    return product.but(inputs=(*product.inputs, *layer.inputs[2:]))
