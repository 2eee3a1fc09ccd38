"""Which integer tensors a delegate can compute. It holds them as float32, which is exact up to 2^24.

Bounds flow forward from what is small by its nature: masks, bytes, indices, positions, and floats that were clamped.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir.sizes import largest, size_of
from xnnlower.backend.operators.registry import Trait, config_of, has_trait
from xnnlower.backend.reading.calls import arguments_of, is_item, item_of, operator_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

_EXACT = 2**24
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_CASTS = ("_to_copy", "_to_dim_order_copy", "copy")
_UNREADABLE = Unsupported("it reads int64 from outside, which no delegate can", "Nothing, unless it is slow.")
_NOT_WORTH_LEAVING = Unsupported("an operator outside reads its int64 result", "Nothing, unless it is slow.")
_MAY_NOT_LEAVE = Unsupported("ExecuTorch 1.1 crashes on a delegate's int64 result", 'Pass runtime="1.4.1" or later.')


class Interval(NamedTuple):
    low: float
    high: float


_ANY = Interval(-math.inf, math.inf)


def whole_numbers(nodes: Sequence[fx.Node], constants: Constants) -> set[fx.Node]:
    """The integer nodes whose values are exact in float32 and never wrap around, if their operands are read as such."""
    if not any(_is_integer(node) and node.op == "call_function" and node not in constants for node in nodes):
        return set()
    known: dict[fx.Node, Interval] = {}
    whole = set()

    def bounds(operand: Any) -> Interval:
        if isinstance(operand, fx.Node):
            return known.get(operand) or _of_leaf(operand, constants)
        return Interval(operand, operand) if isinstance(operand, int | float) and not math.isnan(operand) else _ANY

    for node in nodes:
        if node.op != "call_function" or node in constants or not tensors_of(node):
            continue
        derived, dtype = _derived(node, bounds), tensors_of(node)[0].dtype
        if dtype == torch.float32:
            known[node] = derived
        elif dtype in _INTEGERS and _holds(dtype, derived) and not _narrows_an_operand(node):
            known[node] = Interval(math.trunc(derived.low), math.trunc(derived.high))
            whole.add(node)
    return whole


def _is_integer(node: fx.Node) -> bool:
    return any(tensor.dtype in _INTEGERS for tensor in tensors_of(node))


def _holds(dtype: torch.dtype, values: Interval) -> bool:
    """A cast drops the fraction. Half a step is left for the rounding of the floats before it."""
    limits = torch.iinfo(dtype)
    return max(limits.min, 1 - _EXACT) - 0.5 <= values.low <= values.high <= min(limits.max, _EXACT - 1) + 0.5


def _narrows_an_operand(node: fx.Node) -> bool:
    """Beside a tensor of bytes, eager first wraps a scalar tensor of a wider type around."""
    dtype, operands = tensors_of(node)[0].dtype, (x for source in node.all_input_nodes for x in tensors_of(source))
    picks = operator_of(node) in ("minimum", "maximum", "clamp")
    return picks and any(operand.dtype not in (dtype, torch.bool) for operand in operands)


def _of_leaf(node: fx.Node, constants: Constants) -> Interval:
    value = value_of(node)
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return _ANY
    if node in constants and 0 < value.numel() <= 2**16 and constants.is_readable(node):
        low, high = constants.value(node).double().aminmax()
        return _ANY if low.isnan() else Interval(low.item(), high.item())
    if value.dtype in (torch.uint8, torch.int8):
        return Interval(torch.iinfo(value.dtype).min, torch.iinfo(value.dtype).max)
    return Interval(0, 1) if value.dtype == torch.bool else _ANY


def _derived(node: fx.Node, bounds: Callable[[Any], Interval]) -> Interval:
    if is_item(node):
        parent, index = item_of(node)
        if has_trait(parent, Trait.INDEX_RESULT) and index == 1:
            return _indices(parent)
        return bounds(parent) if has_trait(parent, Trait.MOVES | Trait.INDEX_RESULT) else _ANY
    if config_of(node) is None:
        return _ANY
    name, given = operator_of(node), arguments_of(node)
    if name in ("argmax", "argmin"):
        return _indices(node)
    if name in ("full", "full_like"):
        return bounds(given["fill_value"])
    if name in _CASTS:
        return bounds(given.get("src", given["x"]))
    if name in ("sum", "cumsum"):
        terms = _elements(given["x"], given["dim"]) if _is_whole_type(given["x"]) else math.inf
        return _at_corners(operator.mul, bounds(given["x"]), Interval(1, terms))
    if name == "arange":
        end = _largest(value_of(node).shape[0]) - 1
        return _sum(bounds(given["start"]), _at_corners(operator.mul, bounds(given["step"]), Interval(0, end)))
    if has_trait(node, Trait.MOVES):
        sources = [*given.get("tensors", ()), *(given[key] for key in ("x", "src", "value") if key in given)]
        return _hull(*map(bounds, sources))
    if name not in _RULES or given.get("alpha", 1) != 1 or given.get("rounding_mode"):
        return _ANY
    operands, rule = _RULES[name]
    return rule(*(_UNSET[key] if given[key] is None else bounds(given[key]) for key in operands.split()))


def _is_whole_type(node: fx.Node) -> bool:
    return not value_of(node).is_floating_point()


def _largest(size: int | torch.SymInt) -> float:
    try:
        return largest(size_of(size))
    except Unsupported:
        return math.inf


def _elements(source: fx.Node, dims: int | list[int] | None) -> float:
    """How many a reduction takes in, at most."""
    sizes = list(map(_largest, value_of(source).shape))
    dims = [dims] if isinstance(dims, int) else dims
    return math.prod(sizes[dim] for dim in dims) if dims and sizes else math.prod(sizes)


def _indices(node: fx.Node) -> Interval:
    given = arguments_of(node)
    pooled = given.get("kernel_size") or given.get("output_size") or ()
    return Interval(0, _elements(given["x"], given.get("dim", list(range(-len(pooled), 0)))) - 1)


def _hull(*parts: Interval) -> Interval:
    return Interval(min(part.low for part in parts), max(part.high for part in parts))


def _at_corners(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    corners = list(itertools.starmap(function, itertools.product(a, b)))
    return _ANY if any(map(math.isnan, corners)) else Interval(min(corners), max(corners))


def _sum(a: Interval, b: Interval) -> Interval:
    return _at_corners(operator.add, a, b)


def _clamped(x: Interval, low: Interval, high: Interval) -> Interval:
    return _at_corners(min, _at_corners(max, x, low), high)


def _rounded_by(function: Callable[[float], int]) -> Callable[[Interval], Interval]:
    return lambda x: Interval(*(function(bound) if math.isfinite(bound) else bound for bound in x))


_UNSET = {"min": Interval(-math.inf, -math.inf), "max": Interval(math.inf, math.inf)}
# An operator's operands, and its result's bounds from theirs.
_RULES: dict[str, tuple[str, Callable[..., Interval]]] = {
    **dict.fromkeys(["amax", "amin", "max", "min"], ("x", _hull)),
    "add": ("x other", _sum),
    "sub": ("x other", lambda x, other: _at_corners(operator.sub, x, other)),
    "rsub": ("x other", lambda x, other: _at_corners(operator.sub, other, x)),
    "mul": ("x other", lambda x, other: _at_corners(operator.mul, x, other)),
    "div": ("x other", lambda x, other: _at_corners(operator.truediv, x, other) if other.low > 0 else _ANY),
    "minimum": ("x other", lambda x, other: _at_corners(min, x, other)),
    "maximum": ("x other", lambda x, other: _at_corners(max, x, other)),
    "where": ("x other", _hull),
    "clamp": ("x min max", _clamped),
    "hardtanh": ("x min_val max_val", _clamped),
    "relu": ("x", lambda x: Interval(max(x.low, 0), max(x.high, 0))),
    "neg": ("x", lambda x: Interval(-x.high, -x.low)),
    "abs": ("x", lambda x: Interval(0, max(-x.low, x.high))),
    "floor": ("x", _rounded_by(math.floor)),
    "ceil": ("x", _rounded_by(math.ceil)),
    "round": ("x", _rounded_by(round)),
    "sigmoid": ("", lambda: Interval(0, 1)),
    "tanh": ("", lambda: Interval(-1, 1)),
}


def stranded(
    nodes: Sequence[fx.Node], claimed: Collection[fx.Node], constants: Constants, may_leave: bool
) -> dict[fx.Node, Unsupported]:
    """The claimed nodes that would have int64 cross a delegate's boundary, where it can't or where that gains nothing.

    What only prepares indices is left ahead of the delegates, since a lookup would otherwise cut them.
    """
    inside, follows_floats = set(claimed), set()
    refusals: dict[fx.Node, Unsupported] = {}

    def refuse(node: fx.Node, reason: Unsupported) -> None:
        node = item_of(node)[0] if is_item(node) else node
        refusals[node] = reason
        inside.difference_update([node, *filter(is_item, node.users)])

    for node in filter(inside.__contains__, nodes):
        sources = [source for source in node.all_input_nodes if source not in constants]
        if any(_is_int64(source) and source not in inside for source in sources):
            refuse(node, _UNREADABLE)
        elif any(x in follows_floats or (tensors_of(x) and tensors_of(x)[0].is_floating_point()) for x in sources):
            follows_floats.add(node)
    for node in filter(inside.__contains__, reversed(nodes)):
        if not _is_int64(node) or has_trait(node, Trait.QUANTIZATION) or inside.issuperset(node.users):
            continue
        if not (may_leave and node in follows_floats):
            refuse(node, _MAY_NOT_LEAVE if node in follows_floats else _NOT_WORTH_LEAVING)
    return refusals


def _is_int64(node: fx.Node) -> bool:
    return isinstance(value := value_of(node), torch.Tensor) and value.dtype == torch.int64
