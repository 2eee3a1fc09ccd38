"""Runs the nodes of a float16 model in float16, where that is accurate on every CPU.

x86 widens float16 to compute. Arm sums products in float16, and takes denormals for zero.
"""

import dataclasses
import functools
import math

import torch

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.layers import bias_of, filter_of, output_axis, sum_of_parts
from xnnlower.backend.ir.sizes import example
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import BINARY, UNARY, WEIGHTED, Op

_HALF = torch.finfo(torch.float16)
# Up to this many random products, a float16 sum stays within 1% of the largest result.
LONGEST_SUM = 1024
_CHANNEL_MULTIPLE = 16
# No visitor labels these float16. Mixed precision does, where it finds them safe.
_ON_REQUEST = (Op.BatchMatrixMultiply, Op.Softmax, Op.GlobalAvgPooling2d)


def _has_half_filter(layer: Node) -> bool:
    return filter_of(layer).values.dtype == torch.float16 and filter_of(layer).scales is None


def products_per_output(layer: Node) -> int:
    filter = layer.inputs[1]
    return filter.count // example(filter.shape[output_axis(layer)])


@rule(Op.FullyConnected, Op.Conv2d)
def split_long_sum(node: Node, readers: Readers) -> Node | None:
    """One layer for each stretch of input channels. In float32 instead, the packed filter would double."""
    if node.precision != HALF or node.type != FLOAT or not _has_half_filter(node):
        return None
    products, channels = products_per_output(node), example(node.source.shape[-1])
    most = LONGEST_SUM * channels // products // _CHANNEL_MULTIPLE * _CHANNEL_MULTIPLE
    if products <= LONGEST_SUM or not most or (node.params and node.params.groups > 1):
        return None
    step = math.ceil(channels / math.ceil(channels / most) / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE
    parts = []
    for start in range(0, channels, step):
        length = min(step, channels - start)
        source = nodes.narrow(node.source, node.rank - 1, start, length)
        filter = filter_of(node).moved(functools.partial(torch.narrow, dim=-1, start=start, length=length))
        params = node.params and dataclasses.replace(node.params, group_input_channels=length)
        parts.append(node.but(inputs=(source, nodes.constant(filter)), params=params, bounds=None))
    return sum_of_parts(parts, node)


@rule(*BINARY, *UNARY, *(WEIGHTED - {Op.ConvTranspose2d}), Op.StaticResizeBilinear2D, *_ON_REQUEST)
def run_in_half(node: Node, readers: Readers) -> Node | None:
    if node.precision != HALF or node.type != FLOAT or node.is_constant:
        return None
    if node.op in WEIGHTED and not (_has_half_filter(node) and products_per_output(node) <= LONGEST_SUM):
        return None
    if (
        not all(map(_fits, node.inputs[:2]))
        or not _bias_fits(node)
        or any(0 < abs(bound) < _HALF.tiny for bound in node.bounds or ())
    ):
        return None
    if node.bounds and len(set(torch.tensor(node.bounds).half().tolist())) == 1:
        return None
    inputs = tuple(nodes.convert(source, HALF) for source in node.inputs)
    return nodes.convert(node.but(inputs=inputs, type=HALF), FLOAT)


def _bias_fits(node: Node) -> bool:
    """One that vanishes is lost beside the products anyway."""
    bias = bias_of(node)
    return bias is None or bool(bias.abs().max() <= _HALF.max)


def _fits(node: Node) -> bool:
    if node.op is not Virtual.CONSTANT:
        return True
    peak = node.params.real().abs().nan_to_num(0, 0, 0).max().item()
    return node.params.scales is None and (peak == 0 or _HALF.tiny <= peak <= _HALF.max)
