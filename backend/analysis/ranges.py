"""Bounds on each value, and whether it can be NaN."""

import itertools
import math
import operator
from collections.abc import Callable

import torch

from xnnlower.backend.facts import ANYTHING, FLOAT_MAX, Range, facts_of
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import MOVEMENT, Virtual
from xnnlower.backend.ir.sizes import largest, smallest
from xnnlower.serialization.graph import WEIGHTED, Op, PerTensor

_LARGEST_EXPONENT = 88


class Ranges:
    """Works out a node's range when it is first asked for."""

    def __init__(self) -> None:
        self._known: dict[Node, Range | None] = {}

    def __getitem__(self, node: Node) -> Range:
        for step in in_order([node], self._known):
            # Most constants are filters, which nobody asks about.
            self._known[step] = None if step.op is Virtual.CONSTANT else self._derived(step).rounded(torch.float32)
        known = self._known[node] = self._known[node] or Range.of(node.params.real())
        return known

    def _derived(self, node: Node) -> Range:
        if isinstance(stored := node.type.quantization, PerTensor):
            return Range(-255 * stored.scale, 255 * stored.scale)
        if node.op in (Virtual.INPUT, Virtual.UNREAD):
            return facts_of(node.origins[0]).range if node.origins else Range()
        has_own_rule = node.op in _RULES or node.op not in WEIGHTED
        operands = [self[source] for source in node.inputs[: None if has_own_rule else 1]]
        if node.is_constant and Range() in operands:
            return Range()  # Weights that can't be read yet are taken to be sound.
        low, high, may_be_nan = _RULES.get(node.op, _unknown)(node, *operands)
        may_be_nan |= node.op is not Virtual.SETTLE and any(operand.may_be_nan for operand in operands)
        if not any(operand.may_be_infinite for operand in operands) and node.op not in _MAKE_INFINITY:
            low, high = (min(max(bound, -FLOAT_MAX), FLOAT_MAX) for bound in (low, high))
        if node.bounds:
            low, high = (min(max(bound, node.bounds.low), node.bounds.high) for bound in (low, high))
        return Range(low, high, may_be_nan)


def _unknown(node: Node, *operands: Range) -> Range:
    return ANYTHING if any(operand.may_be_infinite for operand in operands) else Range()


def _moved(node: Node, *operands: Range) -> Range:
    padding = [Range.of(torch.tensor(node.params.padding_value))] if node.op is Op.StaticConstantPad else []
    return Range.hull(*operands, *padding)


def _average(node: Node, x: Range) -> Range:
    return x._replace(may_be_nan=x.low == -math.inf and x.high == math.inf)


def _at_corners(function: Callable[[float, float], float]) -> Callable[..., Range]:
    """For a function that rises or falls with each operand."""

    def derive(node: Node, a: Range, b: Range) -> Range:
        corners = list(itertools.starmap(function, itertools.product(a[:2], b[:2])))
        return ANYTHING if any(map(math.isnan, corners)) else Range(min(corners), max(corners))

    return derive


def _product(node: Node, a: Range, b: Range) -> Range:
    if (a.may_be_zero and b.may_be_infinite) or (b.may_be_zero and a.may_be_infinite):
        return ANYTHING
    if node.inputs[0] is node.inputs[1]:
        return _square(node, a)
    return _at_corners(operator.mul)(node, a, b)


def _sum_of_products(node: Node, a: Range, b: Range, bias: Range | None = None) -> Range:
    if a.may_be_infinite or b.may_be_infinite:
        return ANYTHING
    length = node.source.shape[-1]
    # A window may lie on padding.
    terms = Range(0, node.params.taps) if node.op is Op.DepthwiseConv2d else Range(smallest(length), largest(length))
    total = _at_corners(operator.mul)(node, _at_corners(operator.mul)(node, a, b), terms)
    return _at_corners(operator.add)(node, total, bias) if bias else total


def _quotient(node: Node, a: Range, b: Range) -> Range:
    if node.inputs[1].is_constant and b == Range():
        return _unknown(node, a)
    if b.may_be_zero:
        return ANYTHING._replace(may_be_nan=a.may_be_zero or (a.may_be_infinite and b.may_be_infinite))
    low, high, may_be_nan = _at_corners(operator.truediv)(node, a, b)
    return Range(low, high, may_be_nan) if a.may_be_infinite else Range(max(low, -FLOAT_MAX), min(high, FLOAT_MAX))


def _prelu(node: Node, x: Range, slope: Range) -> Range:
    negative = [x.low * bound for bound in slope[:2]] if x.low < 0 else []
    if any(map(math.isnan, negative)):
        return ANYTHING
    return Range(min([0, *negative]), max([x.high, 0, *negative]))


def _magnitude(node: Node, x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), x.peak)


def _square(node: Node, x: Range) -> Range:
    low, high, _ = _magnitude(node, x)
    return Range(low * low, high * high)


def _root(node: Node, x: Range) -> Range:
    # A sum of squares may well have overflowed.
    return Range(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0)) if x.high < FLOAT_MAX else x.high, x.low < 0)


def _reciprocal_root(node: Node, x: Range) -> Range:
    root = _root(node, x)
    return Range(1 / root.high if root.high else math.inf, 1 / root.low if root.low else math.inf, root.may_be_nan)


def _rounding(function: Callable[[float], int]) -> Callable[[Node, Range], Range]:
    def derive(node: Node, x: Range) -> Range:
        low, high = (function(bound) if math.isfinite(bound) else bound for bound in x[:2])
        return Range(low, high)

    return derive


def _logarithm(node: Node, x: Range) -> Range:
    low, high = (math.log(bound) if bound > 0 else -math.inf for bound in x[:2])
    return Range(low, high, x.low < 0)


def _exponential(node: Node, x: Range) -> Range:
    low, high = (math.exp(bound) if bound < _LARGEST_EXPONENT else math.inf for bound in x[:2])
    return Range(low, high)


_MAKE_INFINITY = (Op.Div, Op.ReciprocalSquareRoot, Op.Log, Op.Exp, Op.StaticConstantPad)
_RULES: dict[Op | Virtual, Callable[..., Range]] = {
    **dict.fromkeys([*MOVEMENT, Op.MaxPooling2d, Op.Convert, Op.Clamp, Virtual.DYNAMIC_QUANTIZE], _moved),
    **dict.fromkeys([Op.BatchMatrixMultiply, Op.DepthwiseConv2d], _sum_of_products),
    **dict.fromkeys([Op.GlobalAvgPooling2d, Op.AvgPooling2d], _average),
    **dict.fromkeys([Op.Sin, Op.Cos], lambda node, x: Range(-1, 1, x.may_be_infinite)),
    **dict.fromkeys([Op.Sigmoid, Virtual.SETTLE], lambda node, x: Range(0, 1)),
    Virtual.ZEROS: lambda node: Range(0, 0),
    Op.Floor: _rounding(math.floor),
    Op.Ceiling: _rounding(math.ceil),
    Op.Softmax: lambda node, x: Range(0, 1, x.may_be_infinite),
    Op.Tanh: lambda node, x: Range(-1, 1),
    Op.Negate: lambda node, x: Range(-x.high, -x.low),
    Op.Add: _at_corners(operator.add),
    Op.Subtract: _at_corners(operator.sub),
    Op.Minimum: _at_corners(min),
    Op.Maximum: _at_corners(max),
    Op.Multiply: _product,
    Op.Div: _quotient,
    Op.PReLU: _prelu,
    Op.Abs: _magnitude,
    Op.Square: _square,
    Op.SquareRoot: _root,
    Op.ReciprocalSquareRoot: _reciprocal_root,
    Op.Log: _logarithm,
    Op.Exp: _exponential,
}
