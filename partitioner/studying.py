"""Learns what only a whole graph shows, and leaves it on each node as its Facts."""

from collections.abc import Sequence

from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.calls import is_within, module_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.reading.facts import FACTS, Facts
from xnnlower.partitioner.exactness import exactness
from xnnlower.partitioner.suspects import suspects
from xnnlower.partitioner.whole_numbers import whole_numbers


def study(
    graph: fx.Graph, constants: Constants, caller: fx.Node | None, float32_modules: Sequence[str]
) -> dict[fx.Node, Unsupported]:
    """Returns the nodes that the facts rule out. `caller` is the branch or loop that the graph is a body of."""
    nodes = list(graph.nodes)
    (exact, declined), suspect = exactness(graph, constants, caller), suspects(graph, constants, caller)
    whole, formulas = whole_numbers(nodes, constants), _formulas(nodes, constants)
    for node in nodes:
        is_transform = has_trait(node, Trait.WEIGHTED) and not formulas.isdisjoint(node.all_input_nodes)
        is_kept = is_transform or has_trait(node, Trait.ACCUMULATES) or is_within(module_of(node), float32_modules)
        node.meta[FACTS] = Facts(node in exact or node in whole, node in suspect, is_kept, node in whole)
    return declined


def _formulas(nodes: list[fx.Node], constants: Constants) -> set[fx.Node]:
    """Constants that come from no stored tensor, as a Fourier matrix does. A product with one is no learned layer."""
    found: set[fx.Node] = set()
    for node in nodes:
        is_computed = node.op == "call_function" and node in constants and not constants.is_parameter(node)
        if is_computed and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found
