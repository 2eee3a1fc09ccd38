"""The order of the steps that make a graph legal."""

from collections.abc import Sequence

from xnnlower.backend.context import Context
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.passes.legalize import ends, in_place, lifetimes, old_runtimes, rules
from xnnlower.backend.passes.rewriter import rewrite, rules_of
from xnnlower.backend.passes.simplify import constant_folding, copies
from xnnlower.serialization.graph import Op, Slice


def legalized(outputs: Sequence[Node], inputs: Sequence[Node], context: Context) -> list[Node]:
    target = context.target
    outputs = ends.without_slices_from_the_end(outputs)
    outputs = rewrite(outputs, [*rules_of(constant_folding, rules), *old_runtimes.rules_for(target)])
    # 1.3 and 1.4 merge two reshapes themselves, and may use freed memory as they do.
    outputs = rewrite(lifetimes.make_constants_at_run_time(outputs, inputs), [copies.merge_reshapes])
    # A file that names no runtime may meet any, and this fault is silent.
    if not target.has_runtime("1.5"):
        outputs = in_place.without_overwritten_operands(outputs)
    return _each_with_a_value_of_its_own(outputs, has_copy=target.has_runtime("1.1"))


def _each_with_a_value_of_its_own(outputs: Sequence[Node], has_copy: bool) -> list[Node]:
    """A value is tied to one argument, so an input or a repeated output is copied."""
    results: dict[Node, None] = {}
    for node in outputs:
        if node in results or node.op is Virtual.INPUT:
            whole = Slice((0,) * node.rank, (0,) * node.rank)
            op, params = (
                (Op.Copy, None) if has_copy else (Op.StaticSlice, whole) if node.rank else (Op.StaticReshape, None)
            )
            node = Node(op, (node,), node.shape, params, type=node.type, origins=node.origins)
        results[node] = None
    return list(results)
