"""Gives a counted size the bounds that the operators before it imply, as for a sum of clamped durations."""

import math
import operator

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
    node, graph = count.node, count.node.graph
    with graph.inserting_before(node.next):
        size = node if count.axis is None else graph.call_function(aten.sym_size.int, (node, count.axis))
        for compare, bound in ((operator.ge, low), (operator.le, high)):
            holds = graph.call_function(compare, (size, bound))
            graph.call_function(aten._assert_scalar.default, (holds, f"a count lies outside {low} to {high}"))
    node.meta.pop("unbacked_bindings", None)  # The caller's program has the old symbol, which stays as it is.
