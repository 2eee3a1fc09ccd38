"""Repairs the nodes that XNNPACK gets wrong for NaN, infinity or huge values, wherever such a value can reach them."""

import math
from collections.abc import Callable, Sequence

import torch

from xnnlower.backend.analysis.ranges import Ranges
from xnnlower.backend.builder.windows import slides_of
from xnnlower.backend.facts import FLOAT_MAX
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, Type, Virtual
from xnnlower.backend.ir.layers import DEPTHWISE_TAPS
from xnnlower.backend.ir.nodes import with_scalar
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import POOLINGS, WEIGHTED, Bounds, Datatype, Op, PerTensor

# x86 takes roots through a reciprocal, which is denormal beyond this.
_LARGEST_ROOTED = 2.0**126
# Beyond this, sin and cos leave [-1, 1] and then become NaN. Neighbouring floats are a radian apart by then.
_LARGEST_ANGLE = 2.0**23
# With AVX-512, the sigmoid of anything larger is NaN.
_LARGEST_LOGIT, _SATURATED_LOGIT = 2.0**90, 128.0
_BYTE = Type(Datatype.QUINT8, PerTensor(1.0, 0))


def guarded(outputs: Sequence[Node], ranges: Ranges) -> list[Node]:
    return _repaired(outputs, lambda node: _guarded(node, ranges))


def with_bounded_sigmoids(outputs: Sequence[Node]) -> list[Node]:
    """This comes after optimization, where the clamp would hide the patterns that a sigmoid is part of."""
    ranges, readers = Ranges(), Readers.in_graph(outputs)

    def limited(node: Node, original: Node) -> Node:
        """A layer clamps for nothing, so one that only a SiLU reads takes the bound itself."""
        gates = [x for x in readers.of(original) if x and x.op is Op.Sigmoid]
        if node.op not in WEIGHTED or node.type != FLOAT or node.bounds or not gates or not ranges[original].is_finite:
            return node
        is_silu = readers.all(original, lambda x: x in gates or (x.op is Op.Multiply and gates[0] in x.inputs))
        return node.but(bounds=Bounds(-_LARGEST_LOGIT, _LARGEST_LOGIT)) if is_silu else node

    def bounded(node: Node) -> Node:
        if node.op is not Op.Sigmoid or node.type.quantization:
            return node
        is_safe = ranges[node.source].peak <= (_LARGEST_LOGIT if node.type == FLOAT else FLOAT_MAX)
        return node if is_safe else node.reading(_clamp(node.source, -_SATURATED_LOGIT, _SATURATED_LOGIT))

    return _repaired(substitute(outputs, limited), bounded)


def _repaired(outputs: Sequence[Node], repair: Callable[[Node], Node]) -> list[Node]:
    seen: set[Node] = set()

    def change(node: Node, original: Node) -> Node:
        result = repair(node)
        for fresh in in_order([result], seen):
            seen.add(fresh)
            if not fresh.origins:
                fresh.origins, fresh.needs = node.origins, node.needs
        return result

    return substitute(outputs, change)


def _guarded(node: Node, ranges: Ranges) -> Node:
    match node.op:
        case Virtual.SETTLE if not ranges[node.source].may_be_nan:
            return node.source
        case Virtual.ORDERED:
            return node.source if ranges[node.source].is_finite else _ordered(node.source)
        case Op.ReciprocalSquareRoot if ranges[node.source].low > 1 / _LARGEST_ROOTED:
            # XNNPACK's own node gives NaN for zero and for infinity.
            return node.but(op=Op.SquareRoot, inputs=(_reciprocal(node.source),))
        case Op.ReciprocalSquareRoot:
            return _reciprocal(_guarded(node.but(op=Op.SquareRoot), ranges))
        case Op.SquareRoot if ranges[node.source].high >= _LARGEST_ROOTED:
            root = with_scalar(
                Op.Multiply, node.reading(_clamp(with_scalar(Op.Multiply, node.source, 0.25), high=FLOAT_MAX / 4)), 2
            )
            # The product is below the root of every finite value. x86 takes the second operand if one is NaN.
            return nodes.binary(Op.Maximum, with_scalar(Op.Multiply, node.source, 2.0**-65), root)
        case Op.Log if ranges[node.source].may_be_nan or ranges[node.source].high >= FLOAT_MAX:
            return nodes.binary(Op.Add, node, _clamp(with_scalar(Op.Add, node.source, -FLOAT_MAX), low=0))
        case Op.Sin | Op.Cos:
            angle, bounded = ranges[node.source], _clamp(node.source, -_LARGEST_ANGLE, _LARGEST_ANGLE)
            # They can be one step beyond 1, which a root or an arcsine would turn into NaN.
            result = _clamp(node.reading(bounded) if angle.peak > _LARGEST_ANGLE else node, -1, 1)
            nan_for_infinity = nodes.binary(Op.Subtract, node.source, node.source)
            return nodes.binary(Op.Add, result, nan_for_infinity) if angle.may_be_infinite else result
        case Op.Exp | Op.Minimum | Op.Maximum:
            for source in [source for source in node.inputs if ranges[source].may_be_nan]:
                node = nodes.binary(Op.Add, node, _only_nan(source))
        case op if op in POOLINGS and ranges[node.source].may_be_nan:
            return nodes.binary(Op.Add, node, _pooled_nan(node))
        case Op.DepthwiseConv2d if node.params.taps not in DEPTHWISE_TAPS and ranges[node.source].may_be_nan:
            return _without_spreading_nan(node)
    return node


def _ordered(x: Node) -> Node:
    is_nan = nodes.unary(Virtual.SETTLE, _only_nan(x), 1)
    negated = _clamp(with_scalar(Op.Multiply, _negated_numbers(x, is_nan), 0.25), -FLOAT_MAX / 2, FLOAT_MAX / 2)
    return nodes.binary(Op.Subtract, with_scalar(Op.Multiply, is_nan, FLOAT_MAX), negated)


def _negated_numbers(x: Node, is_nan: Node) -> Node:
    """`-x`, with zero for NaN."""
    return nodes.binary(Op.PReLU, with_scalar(Op.Add, is_nan, -1), x)


def _only_nan(x: Node) -> Node:
    """Zero for every number."""
    return _clamp(x, 0, 0)


def _pooled_nan(pooling: Node) -> Node:
    nan = _only_nan(pooling.source)
    if all(x.dilation == 1 and max(x.before, x.after) < x.kernel for x in slides_of(pooling.params)):
        # The average of a NaN is NaN on Arm and -inf on x86.
        average = nodes.make(Op.AvgPooling2d, nan, params=pooling.params, flags=pooling.flags)
        return nodes.binary(Op.Subtract, average, average)
    return _nan_where(pooling.reading(nodes.unary(Virtual.SETTLE, nan, 1)))


def _without_spreading_nan(layer: Node) -> Node:
    """The kernel fills up its taps with neighbouring pixels times zero."""
    is_nan = nodes.unary(Virtual.SETTLE, _only_nan(layer.source), 1)
    numbers = nodes.unary(Op.Negate, _negated_numbers(layer.source, is_nan))
    ones = nodes.constant(torch.ones(example_shape(layer.inputs[1].shape)))
    counts = nodes.make(Op.DepthwiseConv2d, is_nan, ones, params=layer.params)
    return nodes.binary(Op.Add, layer.reading(numbers), _nan_where(counts))


def _nan_where(positive: Node) -> Node:
    return with_scalar(Op.PReLU, nodes.binary(Op.Subtract, nodes.scalar(0), positive), math.nan)


@rule(Virtual.SETTLE)
def settle_through_bytes(node: Node, readers: Readers) -> Node:
    """Only a conversion to integers ends a NaN on every CPU. What it becomes varies, but is the same for `1 - NaN`.

    It comes after the convert stage, which would take the conversions for quantization.
    """
    truth, opposite = node.source, _from_one(node.source)
    first, second = (nodes.convert(nodes.convert(x, _BYTE), FLOAT) for x in (truth, opposite))
    if node.params:
        return _from_one(_clamp(nodes.binary(Op.Subtract, second, first), low=0))
    return _clamp(nodes.binary(Op.Subtract, first, second), low=0)


def _reciprocal(x: Node) -> Node:
    return nodes.binary(Op.Div, nodes.scalar(1, x.rank), x)


def _from_one(x: Node) -> Node:
    return nodes.binary(Op.Subtract, nodes.scalar(1), x)


def _clamp(x: Node, low: float = -math.inf, high: float = math.inf) -> Node:
    return nodes.unary(Op.Clamp, x, bounds=Bounds(low, high))
