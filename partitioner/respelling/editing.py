"""Edits of a graph: a call that needs no tracing, and Python functions that the next tracing spells out."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import value_of
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in


@dataclasses.dataclass(frozen=True)
class Substitution:
    """A respelling that takes each call by itself."""

    matches: Callable[[fx.Node], bool]
    respell: Callable[[fx.Node], None]
    DECOMPOSED = ()

    def is_needed(self, program: ExportedProgram, policy: Policy) -> bool:
        return any(map(self.matches, calls_in(program)))

    def edit(self, program: ExportedProgram, policy: Policy) -> bool:
        found = list(filter(self.matches, calls_in(program)))
        for node in found:
            self.respell(node)
        return bool(found)


def call_after(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_after(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {**before.meta, "val": target(*fx.node.map_arg(args, value_of), **kwargs)}
    return node


def spell_as(node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
    node.target, node.args, node.kwargs = function, args, {}
    # The sizes that it counts get new symbols, of which nothing is assumed yet.
    node.meta.pop("unbacked_bindings", None)


def derived(source: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    """`function(source, *args)`, once for all who ask. So the sizes that it counts are known to be the same."""
    for user in source.users:
        if user.target is function and user.args == (source, *args):
            return user
    last_input = source.graph.find_nodes(op="placeholder")[-1]
    with source.graph.inserting_after(last_input if source.op == "placeholder" else source):
        node = source.graph.call_function(function, (source, *args))
    node.meta = {key: source.meta[key] for key in ("stack_trace", "nn_module_stack") if key in source.meta}
    return node
