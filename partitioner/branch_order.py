"""A branch's results must be read before the next branch or loop runs.

ExecuTorch gives all bodies of a graph the same memory, and leaves a `cond`'s results there. It also reorders a graph
whenever it cuts out a delegate, so only dependencies hold an order.
"""

import itertools

import torch
from torch import fx

from xnnlower.backend.reading.bodies import DELEGABLE


def contenders(graph: fx.Graph) -> list[fx.Node]:
    """The graph's control flow, if one may overwrite another's results."""
    flows = [node for node in graph.nodes if node.target in DELEGABLE]
    return flows if len(flows) > 1 and any(map(is_branch, flows)) else []


def is_branch(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.cond


def bears_reordering(graph: fx.Graph) -> bool:
    for first, second in itertools.pairwise(contenders(graph)):
        readers = {reader for item in first.users for reader in item.users} if is_branch(first) else set()
        if not _ancestors(second) >= {first, *readers}:
            return False
    return True


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found
