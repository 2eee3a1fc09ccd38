"""Norms that read float16 results take their mean once.

A norm also takes the mean of its deviations, to remove the first mean's rounding error. That error is thousands of
times smaller than the one that float16 has already put into each element.
"""

from collections.abc import Sequence

from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node, substitute
from xnnlower.backend.ir.kinds import HALF, MOVEMENT
from xnnlower.backend.ir.layers import behind
from xnnlower.backend.reading.calls import operator_of
from xnnlower.serialization.graph import WEIGHTED, Op


def is_in_norm(node: Node) -> bool:
    return any(operator_of(origin).endswith(("layer_norm", "group_norm", "instance_norm")) for origin in node.origins)


def without_second_means(outputs: Sequence[Node]) -> list[Node]:
    coarse: set[Node] = set()  # The result of a float16 layer, or a sum with such a term.
    negligible: set[Node] = set()  # Zero, but for the first mean's error.

    def change(node: Node, original: Node) -> Node:
        if (node.op in WEIGHTED and node.precision == HALF) or _inherits(node, coarse, Op.Add):
            coarse.add(node)
        if not is_in_norm(node) or node.needs & Need.EXACT or node.keeps_float32:
            return node
        if _recentred(node) in coarse or _inherits(node, negligible, Op.Multiply, Op.Square, Op.GlobalAvgPooling2d):
            negligible.add(node)
        elif node.op is Op.Subtract and node.inputs[1] in negligible and node.source.shape == node.shape:
            return node.source
        return node

    return substitute(outputs, change)


def _inherits(node: Node, marked: set[Node], *from_any_operand: Op) -> bool:
    if node.op in MOVEMENT:
        return marked.issuperset(node.inputs)
    return node.op in from_any_operand and not marked.isdisjoint(node.inputs)


def _recentred(node: Node) -> Node | None:
    """The norm's input, if the node is a mean of its deviations."""
    if node.op is not Op.GlobalAvgPooling2d:
        return None
    source = behind(node.source)
    return source.source if source.op is Op.Subtract and source.origins == node.origins else None
