"""Replaces what the wire format or XNNPACK's kernels cannot take. These rules run with optimization off, too."""

import functools

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.layers import channel_scales, filter_of, finished, is_widening, with_filter
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.ir.weights import Weights
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import CONVOLUTIONS, MAX_RANK, TRANSPOSE_WEIGHTS, Bounds, Op


@rule(Virtual.DYNAMIC_QUANTIZE)
def keep_in_float(node: Node, readers: Readers) -> Node:
    return node.source


@rule(Virtual.FIRST_GREATEST)
def pool_for_indices(node: Node, readers: Readers) -> Node:
    values = nodes.make(Op.ArgMaxPooling2d, node.source, params=node.params)
    indices = Node(Virtual.INDICES, (values,), values.shape, type=node.type)
    # XNNPACK crashes unless something reads the values too.
    zero = nodes.convert(nodes.unary(Op.Clamp, nodes.corner(values), bounds=Bounds(0, 0)), node.type)
    return nodes.binary(Op.Add, indices, zero)


@rule(*CONVOLUTIONS)
def widen_filter_of_float_convolution(node: Node, readers: Readers) -> Node | None:
    """XNNPACK has no convolution of float activations with an integer filter."""
    filter = filter_of(node)
    if filter.scales is None or node.source.type != FLOAT:
        return None
    return with_filter(node, Weights(filter.real(), None, filter.external_tag))


@rule(Op.FullyConnected)
def weight_only_linear(node: Node, readers: Readers) -> Node | None:
    """Float activations with an integer filter have a kernel for one scale a row, which also scales its bias."""
    filter = filter_of(node)
    if filter.scales is None or node.source.type != FLOAT:
        return None
    if channel_scales(node) is not None:
        return finished(node.but(inputs=node.inputs[:2], bounds=None), node) if len(node.inputs) > 2 else None
    groups = filter.scales.shape[1]
    width = filter.values.shape[1] // groups
    parts = []
    for group, values in enumerate(filter.values.split(width, 1)):
        columns = Weights(values, filter.scales[:, group : group + 1], filter.external_tag)
        source = nodes.narrow(node.source, node.rank - 1, group * width, width)
        parts.append(nodes.fully_connected(source, nodes.constant(columns)))
    return finished(functools.reduce(functools.partial(nodes.binary, Op.Add), parts), node)


@rule(Op.StaticReshape)
def change_rank_without_reshape(node: Node, readers: Readers) -> Node | None:
    """With several dynamic axes, broadcasting adds axes of size 1, a mean drops two, and a transpose moves them."""
    if count_varying(node.shape) <= 1:
        return None
    result = node.source
    if result.rank != node.rank:
        result = nodes.convert(result, FLOAT)
    while result.rank != node.rank:
        surplus = result.rank - node.rank
        if surplus < 0 or (surplus == 1 and result.rank < MAX_RANK):
            result = nodes.binary(Op.Add, result, nodes.scalar(0, node.rank if surplus < 0 else result.rank + 1))
        else:
            units = [axis for axis, size in enumerate(result.shape) if size == 1][:2]
            others = [axis for axis in range(result.rank) if axis not in units]
            result = nodes.mean(nodes.transpose(result, [*others[:-1], *units, others[-1]]), keep_dims=False)
    units = [axis for axis, size in enumerate(result.shape) if size == 1]
    others = [axis for axis in range(result.rank) if axis not in units]
    result = nodes.transpose(result, [(units if size == 1 else others).pop(0) for size in node.shape])
    return nodes.convert(result, node.type)


@rule(Op.BatchMatrixMultiply)
def read_right_factor_transposed(node: Node, readers: Readers) -> Node | None:
    """XNNPACK makes this rewrite itself, but in place, which is wrong when the left factor is the same value."""
    left, right = node.inputs
    if right.op is not Op.StaticTranspose or not readers.single(right):
        return None
    perm = [*right.params.perm[:-2], right.params.perm[-1], right.params.perm[-2]]
    if node.flags & TRANSPOSE_WEIGHTS and perm != sorted(perm):
        return None
    return node.but(inputs=(left, nodes.transpose(right.source, perm)), flags=node.flags ^ TRANSPOSE_WEIGHTS)


@rule(Op.StaticConstantPad)
def pad_apart_from_half(node: Node, readers: Readers) -> Node | None:
    """Where XNNPACK runs a float16 node in float32 for want of a kernel, it garbles the value of a pad that follows."""
    source = node.source.source if is_widening(node.source) else node.source
    if node.params.padding_value == 0 or source.type != HALF or source.op is Virtual.INPUT:
        return None
    wide = nodes.convert(node.source, FLOAT)
    # XNNPACK would remove a Copy.
    return nodes.convert(node.but(inputs=(nodes.binary(Op.Maximum, wide, wide),), type=FLOAT), node.type)
