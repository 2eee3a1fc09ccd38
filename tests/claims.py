"""Holds what an op config claims against the nodes that its visitor emits. conftest.py does so at every visit."""

import math

from xnnlower.backend.facts import facts_of
from xnnlower.backend.ir.graph import evaluate, in_order
from xnnlower.backend.ir.kinds import MOVEMENT, Virtual
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.operators.registry import INTEGRAL, Call, Trait, config_of
from xnnlower.backend.reading.calls import name_of
from xnnlower.serialization.graph import BINARY, WEIGHTED, Op

# Each list names what is allowed, so a new kind of node backs no claim until it is added.
_PICKING = {*MOVEMENT, *Virtual, Op.Convert, Op.Negate, Op.Clamp, Op.Minimum, Op.Maximum}
_PICKING |= {Op.MaxPooling2d, Op.ArgMaxPooling2d}
_ROUNDED_ONCE = {*_PICKING, *BINARY, *WEIGHTED, Op.BatchMatrixMultiply}
_ROUNDED_ONCE |= {Op.Abs, Op.Square, Op.LeakyReLU, Op.Floor, Op.Ceiling}
_AVERAGES = {Op.AvgPooling2d, Op.GlobalAvgPooling2d}
_TAME = {*_ROUNDED_ONCE, *_AVERAGES} - {Op.Floor, Op.Ceiling}
# Where a size varies, zeros are added, and a mask of zeros and ones is worked out and multiplied.
_MOVING = {*_PICKING, Op.Add, Op.Subtract, Op.PReLU, Op.Multiply, Op.BatchMatrixMultiply}


class _Earlier:
    def __contains__(self, node):
        return bool(node.origins)


def audited(visit):
    def visit_and_audit(node, tensor_of):
        results = visit(node, tensor_of)
        emitted = in_order([result.node for result in results if hasattr(result, "node")], _Earlier())
        of_sizes = set()  # Computed from sizes and constants alone.
        for each in emitted:
            if each.is_constant or each.op is Virtual.ZEROS or (each.inputs and of_sizes.issuperset(each.inputs)):
                of_sizes.add(each)
        _audit(node, [each for each in emitted if each not in of_sizes])
        return results

    return visit_and_audit


def _audit(node, emitted):
    config = config_of(node)
    is_exact = config.traits & (Trait.EXACT | INTEGRAL) or config.exact_if(Call(node, None))
    is_asked = facts_of(node).exact or "exact" not in config.parameters
    claims = {
        "to be exact": (is_exact and is_asked, _is_exact),
        "only to move elements": (config.traits & Trait.MOVES, lambda each: each.op in _MOVING or _only_picks(each)),
        "to be tame": (config.traits & Trait.TAME, lambda each: each.op in _TAME),
    }
    for claim, (is_made, backs) in claims.items():
        against = {each.op.name for each in emitted if not backs(each)} if is_made else ()
        assert not against, f"{name_of(node)} claims {claim}, but emits {', '.join(sorted(against))}"


def _only_picks(node):
    return node.op in WEIGHTED and set(evaluate(node.inputs[1]).values.unique().tolist()) <= {0, 1}


def _is_exact(node):
    if node.op not in _AVERAGES:
        return node.op in _ROUNDED_ONCE
    # XNNPACK multiplies the sum by the count's reciprocal.
    window = node.source.shape[-3:-1] if node.op is Op.GlobalAvgPooling2d else [node.params.taps]
    return not count_varying(window) and math.prod(window).bit_count() == 1
