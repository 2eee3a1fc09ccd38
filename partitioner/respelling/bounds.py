"""Gives a counted size the bounds that the operators before it imply, as for a sum of clamped durations."""

import math
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.facts import FLOAT_MAX, facts_of
from xnnlower.backend.ir.sizes import planned, size_of
from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import value_of
from xnnlower.partitioner.counted import Count, counts_in
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.studying import study

DECOMPOSED = ()
_MOST = 2**20  # A looser bound would plan more memory than the user expects.


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(map(_lacks_a_bound, counts_in(program)))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    # Only the core operators have configs. Their program has the same symbols.
    core = program.run_decompositions()
    study(core.graph_module, policy.constants(core), ())
    implied = {count.symbol: _implied(count.node) for count in filter(_lacks_a_bound, counts_in(core))}
    found = [(count, bounds) for count in counts_in(program) if (bounds := implied.get(count.symbol))]
    for count, bounds in found:
        assert_within(count, *bounds)
    return bool(found)


def _lacks_a_bound(count: Count) -> bool:
    return not (count.bounds.lower.is_Integer and count.bounds.upper.is_Integer)


def _implied(node: fx.Node) -> tuple[int, int] | None:
    if node.target not in (aten._local_scalar_dense.default, aten.repeat_interleave.Tensor):
        return None
    (source,) = node.all_input_nodes
    low, high, _ = facts_of(source).range
    if node.target is aten.repeat_interleave.Tensor and high < FLOAT_MAX:
        try:
            low, high = 0, high * planned(size_of(value_of(source).shape[0]))
        except Unsupported:
            return None
    return (math.floor(low), math.ceil(high)) if -_MOST <= low <= high <= _MOST else None


def assert_within(count: Count, low: int, high: int) -> None:
    with count.node.graph.inserting_after(count.node):
        count.node.graph.call_function(_check, (count.node, count.axis, low, high))
    count.node.meta.pop("unbacked_bindings", None)  # The caller's program has the old symbol, which stays as it is.


@fx.node.has_side_effect
def _check(value: Any, axis: int | None, low: int, high: int) -> None:
    size = value if axis is None else value.shape[axis]
    torch._check(size >= low)
    torch._check(size <= high)
