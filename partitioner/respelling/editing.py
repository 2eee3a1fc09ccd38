"""Adds a call to a graph without tracing it again."""

from typing import Any

from torch import fx

from xnnlower.backend.reading.calls import value_of


def call_after(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_after(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {**before.meta, "val": target(*fx.node.map_arg(args, value_of), **kwargs)}
    return node
