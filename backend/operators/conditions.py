"""Comparisons, boolean logic and `where`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch._ops import OpOverload

from xnnlower.backend.builder.elementwise import Operand, maximum, minimum, subtract, unary
from xnnlower.backend.builder.logic import difference, is_nonzero, is_positive, negation, select
from xnnlower.backend.builder.reductions import mean
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.operators.arguments import Result, axes_of
from xnnlower.backend.operators.attention import without_closed_rows
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, config_of, has_trait, lowers
from xnnlower.backend.reading.calls import arguments_of, target_of, value_of
from xnnlower.serialization.graph import Op

LOGIC = Trait.BOOL_RESULT | Trait.BROADCASTS

_NOT_A_NAN_TEST = Constraint(
    "the operands differ",
    lambda call: call.arguments["x"] is not call.arguments["other"],
    "comparing a tensor with itself tests for NaN, which XNNPACK cannot do",
)


def _register_comparison(targets: Sequence[OpOverload], from_difference: Callable[[Tensor], Tensor]) -> None:
    @lowers(*targets, traits=LOGIC, constraints=[_NOT_A_NAN_TEST])
    def compare(x: Tensor, other: Operand, dtypes: dict[str, torch.dtype]) -> Tensor:
        if not isinstance(other, Tensor) and dtypes["x"].is_floating_point:
            # Eager rounds a scalar to the tensor's type before it compares.
            other = torch.tensor(float(other), dtype=torch.float64).to(dtypes["x"]).item()
        return from_difference(difference(x, other))


def _is_negative(x: Tensor) -> Tensor:
    return is_positive(unary(Op.Negate, x))


_register_comparison([aten.gt.Tensor, aten.gt.Scalar], is_positive)
_register_comparison([aten.lt.Tensor, aten.lt.Scalar], _is_negative)
_register_comparison([aten.ge.Tensor, aten.ge.Scalar], lambda d: negation(_is_negative(d)))
_register_comparison([aten.le.Tensor, aten.le.Scalar], lambda d: negation(is_positive(d)))
_register_comparison([aten.ne.Tensor, aten.ne.Scalar], is_nonzero)
_register_comparison([aten.eq.Tensor, aten.eq.Scalar], lambda d: negation(is_nonzero(d)))

_BOOL_OPERANDS = Constraint(
    "the operands are bool",
    lambda call: all(value_of(source).dtype == torch.bool for source in call.node.all_input_nodes),
    "an operand is not bool",
    "Compare it with zero first.",
)


def _register_logic(targets: Sequence[OpOverload], visitor: Callable[..., Tensor]) -> None:
    lowers(*targets, traits=LOGIC, constraints=[_BOOL_OPERANDS])(visitor)


_register_logic([aten.logical_not.default, aten.bitwise_not.default], lambda x: negation(x))
_register_logic([aten.logical_and.default, aten.bitwise_and.Tensor], lambda x, other: minimum(x, other))
_register_logic([aten.logical_or.default, aten.bitwise_or.Tensor], lambda x, other: maximum(x, other))
_register_logic([aten.logical_xor.default, aten.bitwise_xor.Tensor], lambda x, other: unary(Op.Abs, subtract(x, other)))


@lowers(aten.any.default, aten.any.dim, aten.any.dims, traits=LOGIC, ignored=["keepdim"])
def any_true(x: Tensor, out: Result, dtypes: dict[str, torch.dtype], dim: int | list[int] | None = None) -> Tensor:
    truth = x if dtypes["x"] == torch.bool else is_nonzero(x)
    return is_positive(mean(truth, [] if dim == [] else axes_of(x, dim))).reshape(out.shape)


# Operators that make NaN out of finite operands, with the operands that can cause it.
_PARTIAL = {
    **dict.fromkeys([aten.sqrt.default, aten.rsqrt.default, aten.reciprocal.default], "x"),
    **dict.fromkeys([aten.log.default, aten.log2.default, aten.log10.default, aten.log1p.default], "x"),
    **dict.fromkeys([aten._softmax.default, aten._log_softmax.default, aten.pow.Tensor_Scalar], "x"),
    **dict.fromkeys([aten.div.Tensor, aten.div.Tensor_mode], "other"),
}
_NAN_SEARCH_DEPTH = 8


def _may_be_nan(node: fx.Node, call: Call, depth: int = _NAN_SEARCH_DEPTH) -> bool:
    """Whether the elementwise expression behind `node` can be NaN where `where` is meant to hide it."""
    target = target_of(node)
    if node in call.constants or not depth or target is None:
        return False
    arguments = arguments_of(node)
    if target in _PARTIAL and not (target is aten.pow.Tensor_Scalar and arguments["exponent"] in range(65)):
        operand = arguments[_PARTIAL[target]]
        if (
            isinstance(operand, fx.Node)
            and operand not in call.constants
            and target_of(operand) is not aten.exp.default
        ):
            return True
    elementwise = torch.Tag.pointwise in target.tags or has_trait(node, Trait.MOVES)
    config = config_of(node)
    if not elementwise or config is None:
        return elementwise
    # An operand that only lends its shape, as to full_like, does not count.
    shape_only = arguments.get("x") if "x" in config.ignored else None
    return any(_may_be_nan(source, call, depth - 1) for source in _float_inputs(node) if source is not shape_only)


def _float_inputs(node: fx.Node) -> list[fx.Node]:
    values = ((source, value_of(source)) for source in node.all_input_nodes)
    return [source for source, value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def _branches_hold_no_nan(call: Call) -> bool:
    branches = (node for node in _float_inputs(call.node) if target_of(node) is not aten._softmax.default)
    return not any(_may_be_nan(branch, call) for branch in branches)


_NO_HIDDEN_NAN = Constraint(
    "neither branch comes from an elementwise expression that can make NaN, such as a root, logarithm or division",
    _branches_hold_no_nan,
    "a branch can be NaN where it is not chosen, and XNNPACK cannot drop a NaN on every CPU",
    "Clamp the operand of the root, logarithm or division instead of masking its result.",
)


@lowers(aten.where.self, traits=LOGIC, constraints=[_NO_HIDDEN_NAN])
def where(condition: Tensor, x: Operand, other: Operand) -> Tensor:
    return select(condition, _without_empty_rows(x), _without_empty_rows(other))


def _without_empty_rows(branch: Operand) -> Operand:
    """Attention code selects after softmax to hide the NaN of fully masked rows, so those rows must not be NaN."""
    if not isinstance(branch, Tensor) or branch.node.op is not Op.Softmax:
        return branch
    scores, _ = without_closed_rows(Tensor.of(branch.node.source))
    return branch.over(nodes.unary(Op.Softmax, scores.contiguous()))
