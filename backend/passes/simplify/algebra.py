"""Simplifies elementwise nodes."""

import math

import torch

from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.layers import constant_of, scalar_of
from xnnlower.backend.ir.weights import Weights, is_moderate, without_repeats
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import BINARY, WEIGHTED, Bounds, Op

_NEUTRAL: dict[Op | Virtual, float] = {Op.Add: 0.0, Op.Multiply: 1.0, Op.Div: 1.0}
_HONOURS_BOUNDS = {*WEIGHTED, Op.MaxPooling2d, Op.AvgPooling2d, Op.Clamp}


@rule(Op.Add, Op.Multiply, Op.Minimum, Op.Maximum, floats_only=True)
def constant_last(node: Node, readers: Readers) -> Node | None:
    left, right = node.inputs
    return node.but(inputs=(right, left)) if left.is_constant and not right.is_constant else None


@rule(Op.Subtract, floats_only=True)
def subtract_as_add(node: Node, readers: Readers) -> Node | None:
    left, right = node.inputs
    if right.op is not Virtual.CONSTANT or left.is_constant:
        return None
    return node.but(op=Op.Add, inputs=(left, nodes.unary(Op.Negate, right)))


@rule(*BINARY, floats_only=True)
def shrink_repeated_constant(node: Node, readers: Readers) -> Node | None:
    left, right = node.inputs
    if right.op is not Virtual.CONSTANT or right.params.scales is not None or left.shape != node.shape:
        return None
    values = without_repeats(right.params.values)
    if values.shape == right.shape:
        return None
    return node.but(inputs=(left, nodes.constant(Weights(values, None, right.params.external_tag), right.type)))


@rule(*_NEUTRAL, floats_only=True)
def drop_neutral_operand(node: Node, readers: Readers) -> Node | None:
    neutral = scalar_of(node.inputs[1]) == _NEUTRAL[node.op]
    return node.source if neutral and node.source.shape == node.shape else None


@rule(Op.Minimum, Op.Maximum, floats_only=True)
def limit_as_clamp(node: Node, readers: Readers) -> Node | None:
    limit = scalar_of(node.inputs[1])
    if limit is None or math.isnan(limit) or node.source.shape != node.shape:
        return None
    bounds = Bounds(high=limit) if node.op is Op.Minimum else Bounds(low=limit)
    return node.but(op=Op.Clamp, inputs=(node.source,), bounds=bounds)


@rule(Op.Clamp)
def fuse_clamp(node: Node, readers: Readers) -> Node | None:
    source, outer = node.source, node.bounds
    assert outer is not None
    if outer == Bounds():
        return source
    if source.op not in _HONOURS_BOUNDS or not readers.single(source):
        return None
    low, high = (min(max(bound, outer.low), outer.high) for bound in source.bounds or Bounds())
    return source.but(bounds=Bounds(low, high), origins=source.origins + node.origins) if low < high else None


@rule(Op.Multiply, floats_only=True)
def square(node: Node, readers: Readers) -> Node | None:
    return node.but(op=Op.Square, inputs=node.inputs[:1]) if node.inputs[0] is node.inputs[1] else None


@rule(Op.Negate, floats_only=True)
def cancel_negations(node: Node, readers: Readers) -> Node | None:
    return node.source.source if node.source.op is Op.Negate else None


@rule(Op.Multiply, floats_only=True, breaks=Need.EXACT)
def merge_factors(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op is not Op.Multiply or not readers.single(inner) or node.type != FLOAT:
        return None
    first, second = constant_of(inner.inputs[1]), constant_of(node.inputs[1])
    if first is None or second is None:
        return None
    if math.prod(torch.broadcast_shapes(first.shape, second.shape)) > max(first.numel(), second.numel()):
        return None
    both = first * second
    return node.but(inputs=(inner.source, nodes.constant(both))) if is_moderate(both) else None


@rule(Op.Multiply, floats_only=True, breaks=Need.EXACT)
def move_scalar_toward_weights(node: Node, readers: Readers) -> Node | None:
    """A scalar factor commutes with reshapes and transposes, and can scale a product's smaller operand."""
    inner, factor = node.source, scalar_of(node.inputs[1])
    if factor is None or not 2**-20 < abs(factor) <= 1 or inner.shape != node.shape or not readers.single(inner):
        return None
    through_product = inner.op is Op.BatchMatrixMultiply and inner.source.count < inner.count
    if not (through_product or inner.op in (Op.StaticReshape, Op.StaticTranspose)) or node.type != FLOAT:
        return None
    return inner.reading(nodes.binary(Op.Multiply, inner.source, nodes.scalar(factor)))


@rule(Op.Div, floats_only=True, breaks=Need.EXACT)
def divide_product_by_multiplying(node: Node, readers: Readers) -> Node | None:
    """A factor can then be folded into the product."""
    divisor = constant_of(node.inputs[1])
    if divisor is None or node.source.op not in (*WEIGHTED, Op.BatchMatrixMultiply) or node.type != FLOAT:
        return None
    return node.but(op=Op.Multiply, inputs=(node.source, nodes.constant(1 / divisor))) if is_moderate(divisor) else None


@rule(Op.Div, floats_only=True, breaks=Need.EXACT)
def recognize_hardswish(node: Node, readers: Readers) -> Node | None:
    """x * clamp(x + 3, 0, 6) / 6, as it is decomposed or written by hand."""
    product = node.source
    if scalar_of(node.inputs[1]) != 6 or product.op is not Op.Multiply or not readers.single(product):
        return None
    x, gate = product.inputs
    if gate.op is not Op.Clamp or gate.bounds != Bounds(0, 6) or gate.source.op is not Op.Add:
        return None
    matches = gate.source.source is x and scalar_of(gate.source.inputs[1]) == 3 and x.shape == node.shape
    return nodes.unary(Op.Hardswish, x) if matches else None
