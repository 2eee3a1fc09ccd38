"""The order of the steps that make a graph legal."""

from collections.abc import Sequence

from xnnlower.backend.context import Context
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.passes.legalize import lifetimes, rules
from xnnlower.backend.passes.rewriter import rewrite, rules_of, sweep_once
from xnnlower.backend.passes.simplify import constant_folding


def legalized(outputs: Sequence[Node], inputs: Sequence[Node], context: Context) -> list[Node]:
    outputs = rewrite(outputs, rules_of(constant_folding, rules))
    return sweep_once(lifetimes.make_constants_at_run_time(outputs, inputs))
