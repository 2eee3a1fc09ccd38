"""Folds two layers that have nothing between them, where one is less work."""

import dataclasses

from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import bias_of, filter_of, with_weights
from xnnlower.backend.ir.weights import Weights, all_finite
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op


@rule(Op.FullyConnected, floats_only=True, breaks=Need.EXACT | Need.CONFINED)
def fold_two_products(node: Node, readers: Readers) -> Node | None:
    """A linear, as a 1x1 convolution is too, goes into the linear or convolution before it."""
    first = node.source
    if first.op not in (Op.FullyConnected, Op.Conv2d) or first.bounds or first.type != FLOAT:
        return None
    if (
        first.needs & (Need.EXACT | Need.CONFINED)
        or not readers.single(first)
        or (first.params and first.params.groups > 1)
    ):
        return None
    if first.keeps_float32 != node.keeps_float32:
        return None
    inner, outer = filter_of(first), filter_of(node)
    if any(each.scales is not None or each.shared or each.is_half for each in (inner, outer)):
        return None
    if len(outer.values) * inner.values[0].numel() > inner.values.numel() + outer.values.numel():
        return None
    matrix, early, bias = outer.values.double(), bias_of(first), bias_of(node)
    values = (matrix @ inner.values.flatten(1).double()).float().reshape(-1, *inner.values.shape[1:])
    if early is not None:
        bias = (matrix @ early.double()).float() + (0 if bias is None else bias)
    if not all_finite(values) or (bias is not None and not all_finite(bias)):
        return None
    params = first.params and dataclasses.replace(first.params, group_output_channels=len(values))
    filter = Weights(values, None, inner.external_tag)
    return with_weights(
        first.but(shape=node.shape, params=params, bounds=node.bounds, needs=node.needs), filter, bias, node
    )
