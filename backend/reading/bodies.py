"""The graphs inside branches and loops."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

# ExecuTorch looks for delegates in the bodies of these.
DELEGABLE = (torch.ops.higher_order.cond, torch.ops.higher_order.map_impl, torch.ops.higher_order.scan)


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The branches or the loop body that the node runs, if it is control flow."""
    held = (getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    return [module for module in held if isinstance(module, fx.GraphModule)]


def passed_on(flow: fx.Node) -> list[Any]:
    """The operands that reach the bodies as they are, as their last placeholders."""
    operands: Any = flow.args[-1]
    return list(operands)


def with_bodies(module: fx.GraphModule, delegable_only: bool = False) -> Iterator[fx.GraphModule]:
    """The module first, and then the bodies in it at any depth."""
    yield module
    for node in module.graph.nodes:
        for body in bodies_of(node) if node.target in DELEGABLE or not delegable_only else ():
            yield from with_bodies(body, delegable_only)


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for each in with_bodies(module) for node in each.graph.nodes]
