"""Bounds on each value, and whether it can be NaN.

A bound of FLOAT_MAX means that nothing is known. An infinite one means that the model makes an infinity on purpose or
by a division, logarithm or exponential. Overflow in a sum or product is not foreseen.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import MOVEMENT, Virtual
from xnnlower.backend.reading.facts import facts_of
from xnnlower.serialization.graph import WEIGHTED, Op, PerTensor

FLOAT_MAX = torch.finfo(torch.float32).max
_LARGEST_EXPONENT = 88


class Range(NamedTuple):
    low: float = -FLOAT_MAX
    high: float = FLOAT_MAX
    may_be_nan: bool = False

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def may_be_infinite(self) -> bool:
        return self.peak == math.inf

    @property
    def is_finite(self) -> bool:
        return not (self.may_be_nan or self.may_be_infinite)

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high


ANYTHING = Range(-math.inf, math.inf, True)


class Ranges:
    """Works out a node's range when it is first asked for. Inputs are finite unless they are suspect."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._suspect = {node.params for node in inputs if any(facts_of(origin).suspect for origin in node.origins)}
        self._known: dict[Node, Range | None] = {}

    def __getitem__(self, node: Node) -> Range:
        for step in in_order([node], self._known):
            # Most constants are filters, which nobody asks about.
            self._known[step] = None if step.op is Virtual.CONSTANT else self._derived(step)
        known = self._known[node] = self._known[node] or _of_values(node.params.real())
        return known

    def _derived(self, node: Node) -> Range:
        if isinstance(stored := node.type.quantization, PerTensor):
            return Range(-255 * stored.scale, 255 * stored.scale)
        if node.op is Virtual.INPUT:
            return ANYTHING if node.params in self._suspect else Range()
        operands = [self[source] for source in node.inputs[: 1 if node.op in WEIGHTED else None]]
        low, high, may_be_nan = _RULES.get(node.op, _unknown)(node, *operands)
        may_be_nan |= node.op is not Virtual.SETTLE and any(operand.may_be_nan for operand in operands)
        if not any(operand.may_be_infinite for operand in operands) and node.op not in _MAKE_INFINITY:
            low, high = (min(max(bound, -FLOAT_MAX), FLOAT_MAX) for bound in (low, high))
        if node.bounds:
            low, high = (min(max(bound, node.bounds.low), node.bounds.high) for bound in (low, high))
        return Range(low, high, may_be_nan)


def _of_values(values: torch.Tensor) -> Range:
    low, high = torch.aminmax(values.nan_to_num(0, math.inf, -math.inf))
    return Range(low.item(), high.item(), bool(values.isnan().any()))


def _unknown(node: Node, *operands: Range) -> Range:
    return ANYTHING if any(operand.may_be_infinite for operand in operands) else Range()


def _hull(node: Node, *operands: Range) -> Range:
    if node.op is Op.StaticConstantPad:
        operands = (*operands, _of_values(torch.tensor(node.params.padding_value)))
    lows, highs, nans = zip(*operands, strict=True)
    return Range(min(lows), max(highs), any(nans))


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


def _quotient(node: Node, a: Range, b: Range) -> Range:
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


def _logarithm(node: Node, x: Range) -> Range:
    low, high = (math.log(bound) if bound > 0 else -math.inf for bound in x[:2])
    return Range(low, high, x.low < 0)


def _exponential(node: Node, x: Range) -> Range:
    low, high = (math.exp(bound) if bound < _LARGEST_EXPONENT else math.inf for bound in x[:2])
    return Range(low, high)


_MAKE_INFINITY = (Op.Div, Op.Log, Op.Exp, Op.StaticConstantPad)
_RULES: dict[Op | Virtual, Callable[..., Range]] = {
    **dict.fromkeys([*MOVEMENT, Op.MaxPooling2d, Op.Convert, Op.Clamp, Virtual.DYNAMIC_QUANTIZE], _hull),
    **dict.fromkeys([Op.GlobalAvgPooling2d, Op.AvgPooling2d], _average),
    **dict.fromkeys([Op.Sin, Op.Cos], lambda node, x: Range(-1, 1, x.may_be_infinite)),
    **dict.fromkeys([Op.Floor, Op.Ceiling], lambda node, x: Range(x.low - 1, x.high + 1)),
    **dict.fromkeys([Op.Sigmoid, Virtual.SETTLE], lambda node, x: Range(0, 1)),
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
    Op.Log: _logarithm,
    Op.Exp: _exponential,
}
