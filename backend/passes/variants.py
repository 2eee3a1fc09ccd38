"""Lets the tuner choose among variants of a rule, by timing each on the largest pattern that it applies to."""

from collections.abc import Callable, Mapping, Sequence

from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.passes.choose.choosing import Measurer
from xnnlower.backend.passes.rewriter import Rule, rewrite

# The nodes of the pattern that ends in a node, in order, or None.
Pattern = Callable[[Node], Sequence[Node] | None]


def fastest_rules(
    outputs: Sequence[Node], pattern: Pattern, variants: Mapping[str, Sequence[Rule]], measurer: Measurer | None
) -> Sequence[Rule]:
    """The variant called "direct" is the one to use without a measurer."""
    found = [nodes for node in in_order(outputs) if (nodes := pattern(node))] if measurer else []
    static = [nodes for nodes in found if not any(count_varying(x.shape) for node in nodes for x in node.inputs)]
    if not measurer or not static:
        return variants["direct"]
    nodes = max(static, key=lambda nodes: sum(node.count for node in nodes))
    kind = " ".join(f"{node!r}{[list(x.shape) for x in node.inputs]}" for node in nodes)
    alone = _cut_out(nodes)
    timings = measurer.timings(kind, lambda: {name: rewrite([alone], rules)[0] for name, rules in variants.items()})
    best = min((name for name in variants if name in timings), key=timings.__getitem__)
    return variants[best if timings[best] <= measurer.thrift.margin * timings["direct"] else "direct"]


def _cut_out(nodes: Sequence[Node]) -> Node:
    """The last of the nodes, with an input in place of whatever else they read."""
    operands = dict.fromkeys(x for node in nodes for x in node.inputs if x not in nodes)
    new = {x: Node(Virtual.INPUT, (), x.shape, position, type=x.type) for position, x in enumerate(operands)}
    for node in nodes:
        new[node] = node.but(inputs=tuple(map(new.__getitem__, node.inputs)))
    return new[nodes[-1]]
