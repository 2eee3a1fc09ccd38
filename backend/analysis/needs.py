"""How wrong each value may get. What a node would magnify, it asks of its operands, and they of theirs."""

import collections
from collections.abc import Iterable, Sequence

from xnnlower.backend.analysis.ranges import Ranges
from xnnlower.backend.facts import FLOAT_MAX, Need, Range
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import MOVEMENT, Virtual
from xnnlower.backend.ir.sizes import largest, product
from xnnlower.serialization.graph import WEIGHTED, Op

FOR_A_STEP = Need.BITS | Need.ZEROS | Need.ABSOLUTE
FOR_AN_ORDER = Need.TIES | Need.ZEROS
FOR_A_DIVISOR = Need.ZEROS | Need.RELATIVE

_NEAR_ZERO = 1e-2
# The first is a norm's factor for a blank region, with the usual epsilon. Beyond the second, a bound says nothing.
_LARGE_GAIN, _UNBOUNDED = 300, 1e19
_LEAST_BIAS, _MOST_ZEROS_IN_BIAS = 1e-3, 1e-3


def needs_of(results: Iterable[tuple[Node, Need]], ranges: Ranges) -> dict[Node, Need]:
    """Of every node that the results are computed from, given their own."""
    needs: dict[Node, Need] = collections.defaultdict(lambda: Need.NONE)
    for node, need in results:
        needs[node] |= need
    for node in reversed(in_order(needs)):
        if not node.is_constant:
            passed = _passed(node, needs[node], ranges)
            for position, source in enumerate(node.inputs):
                needs[source] |= passed | _magnified(node, position, ranges)
    return needs


def label(outputs: Sequence[Node], wanted: Sequence[Need], ranges: Ranges) -> None:
    """Adds to each node's needs. Those for exactness are there already: the partitioner decided how far they go."""
    needs = needs_of(zip(outputs, wanted, strict=True), ranges)
    for node in in_order(outputs):
        node.needs |= needs[node] & ~(Need.EXACT | Need.SIGN)
        if not all(source.is_constant or ranges[source].is_finite for source in node.inputs):
            node.needs |= Need.CONFINED


def _passed(node: Node, need: Need, ranges: Ranges) -> Need:
    """What is left of a node's own need for its operands."""
    if not need or node.op in MOVEMENT or node.op is Op.Convert:
        return need
    if Need.SIGN in need and node.op is Op.Subtract:
        need |= Need.BITS
    need &= ~Need.SIGN
    match node.op:
        case Op.Floor | Op.Ceiling | Virtual.ORDERED:
            return Need.NONE
        case Op.Add | Op.Subtract if any(
            ranges[x].low == ranges[x].high in (FLOAT_MAX, -FLOAT_MAX) for x in node.inputs
        ):
            return Need.NONE  # This only tells infinities from numbers.
        case Op.Add | Op.Subtract if Need.ZEROS in need and any(map(_hides_zeros, node.inputs)):
            return need & ~Need.ZEROS
        case Op.Exp | Op.Cos | Op.Sigmoid | Op.Softmax:
            # A blank region is no longer small behind these, but a step can still lie on its value.
            kept = need & ~Need.RELATIVE if need & Need.EXACT else need & Need.ABSOLUTE
            return kept | Need.ABSOLUTE if Need.RELATIVE in need else kept
        case Op.GlobalAvgPooling2d | Op.AvgPooling2d | Op.BatchMatrixMultiply if _outweighs_small_terms(node, ranges):
            return need & ~Need.RELATIVE
        case op if op in WEIGHTED:
            return need & ~Need.ABSOLUTE
    return need


def _magnified(node: Node, position: int, ranges: Ranges) -> Need:
    """What a node asks of one operand, whoever reads its result."""
    match node.op:
        case Op.Floor | Op.Ceiling:
            return FOR_A_STEP
        case Virtual.ORDERED:
            return FOR_AN_ORDER
        case Op.Sin | Op.Cos | Op.Exp:
            return Need.ABSOLUTE
        case Op.SquareRoot if _nears_zero(node.source, ranges):
            return Need.ZEROS | Need.SIGN
        case Op.Log | Op.ReciprocalSquareRoot if _nears_zero(node.source, ranges):
            return FOR_A_DIVISOR | Need.SIGN
        case Op.Div if _nears_zero(node.inputs[1], ranges):
            return FOR_A_DIVISOR if position else Need.ZEROS
        case Op.Multiply if not (other := node.inputs[1 - position]).is_constant and _is_large_gain(ranges[other]):
            return Need.ZEROS
    return Need.NONE


def _nears_zero(node: Node, ranges: Ranges) -> bool:
    return not node.is_constant and ranges[node].low < _NEAR_ZERO and ranges[node].high > -_NEAR_ZERO


def _is_large_gain(factor: Range) -> bool:
    return _LARGE_GAIN < factor.peak < _UNBOUNDED or factor.may_be_infinite


def _hides_zeros(addend: Node) -> bool:
    """A bias that is the same for all channels does not, since a norm takes it away again."""
    if addend.op is not Virtual.CONSTANT or addend.count == 1:
        return False
    bias = addend.params.real()
    return bool(bias.std() >= _LEAST_BIAS and (bias == 0).float().mean() < _MOST_ZEROS_IN_BIAS)


def _outweighs_small_terms(node: Node, ranges: Ranges) -> bool:
    """Whether it sums enough terms for the large ones to decide. Shares can all be small, and weights pick terms."""
    operands = [ranges[source] for source in node.inputs]
    if node.op is Op.BatchMatrixMultiply:
        terms = largest(node.source.shape[-1])
        if any(x.is_constant for x in node.inputs) or any(each.low < 0 for each in operands):
            return False
    else:
        terms = node.params.taps if node.op is Op.AvgPooling2d else largest(product(node.source.shape[-3:-1]))
    return terms > 2 and any(each.peak > 1 for each in operands)
