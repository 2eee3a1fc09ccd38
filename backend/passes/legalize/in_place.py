"""Keeps releases up to 1.4.1 from writing a result over an operand that is broadcast.

XNNPACK runs a binary node in place on its first operand that is internal, has one reader, and has the result's size.
While a dynamic axis is 1, a broadcast operand has that size. Those releases keep the plan when the axis grows, and
write past the operand. So the full operand goes first, or else the small one gets a second reader.
"""

import collections
from collections.abc import Sequence

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.sizes import Varying, may_be_empty
from xnnlower.backend.passes.legalize.lifetimes import one_beside
from xnnlower.serialization.graph import BINARY, Op

# XNNPACK may remove these, and their reader then sees their source.
_REMOVABLE = (Op.StaticReshape, Op.Copy)


def without_overwritten_operands(outputs: Sequence[Node]) -> list[Node]:
    order = in_order(outputs)
    readers = collections.Counter(source for node in order for source in set(node.inputs))
    external = {*outputs, *(node for node in order if node.op is Virtual.INPUT)}

    def is_reusable(node: Node) -> bool:
        return readers[node] == 1 and node not in external

    def stays_reusable(node: Node) -> bool:
        return is_reusable(node) and (node.op not in _REMOVABLE or stays_reusable(node.source))

    swapped, exposed = set(), {}
    for node in order:
        # XNNPACK applies bounds in a node of their own, which is the only reader of this one.
        if node.op not in BINARY or not (is_reusable(node) or node.bounds):
            continue
        small = [source for source in node.inputs if is_reusable(source) and _is_as_large_at_times(source, node)]
        full = [stays_reusable(source) and _axes_added(source, node) == [] for source in node.inputs]
        if small and full[1] and node.op in (Op.Add, Op.Multiply):
            swapped.add(node)
        elif small and not full[0]:
            exposed[node] = small
    if not swapped and not exposed:
        return list(outputs)

    new: dict[Node, Node] = {}
    last = next(reversed(exposed), None)

    def changed(node: Node, original: Node) -> Node:
        node = node.but(inputs=node.inputs[::-1]) if original in swapped else node
        if original is last:
            node = _depending_on(node, [new[source] for small in exposed.values() for source in small])
        new[original] = node
        return node

    return substitute(outputs, changed)


def _axes_added(operand: Node, result: Node) -> list[int | Varying]:
    """The result's sizes along the axes that the operand is broadcast on."""
    shape = (1,) * (result.rank - operand.rank) + operand.shape
    return [size for own, size in zip(shape, result.shape, strict=True) if own != size]


def _is_as_large_at_times(operand: Node, result: Node) -> bool:
    """The runtime enforces no lower bound, so any dynamic axis may be 1. Empty tensors are equally large too."""
    added = _axes_added(operand, result)
    return bool(added) and (all(isinstance(size, Varying) for size in added) or any(map(may_be_empty, operand.shape)))


def _depending_on(result: Node, operands: Sequence[Node]) -> Node:
    """XNNPACK drops a reader whose result is unused. These make a 1.0, and multiplying by it runs in place."""
    one = one_beside(nodes.concatenate([nodes.reshape(nodes.corner(operand), (1,)) for operand in operands], 0))
    return nodes.convert(nodes.binary(Op.Multiply, nodes.convert(result, FLOAT), one), result.type)
