"""Matches XNNPACK's list of operators with the nodes that they came from.

XNNPACK reports only names, for the graph after its own rewrites. Those keep the order of the nodes, but drop some
and add a few. So the two lists are aligned like a diff, where dropping a node is free if a known rewrite explains it.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

from xnnlower.serialization.graph import (
    CONCATENATIONS,
    POOLINGS,
    WEIGHTED,
    Bounds,
    Datatype,
    Graph,
    Node,
    Op,
    Pad,
    Reshape,
)

# XNNPACK's names for a node, in lower case without spaces, where they are not just the node's own name.
_NAMES = {
    Op.Div: {"divide"},
    Op.Sin: {"sine"},
    Op.Cos: {"cosine"},
    Op.Multiply: {"multiply", "square"},
    Op.Minimum: {"minimum", "clamp"},
    Op.Maximum: {"maximum", "clamp"},
    Op.StaticTranspose: {"transpose"},
    Op.StaticSlice: {"slice"},
    Op.StaticReshape: {"staticreshape", "copy"},
    Op.StaticConstantPad: {"constantpad"},
    Op.StaticResizeBilinear2D: {"resizebilinear"},
    Op.MaxPooling2d: {"maxpooling"},
    Op.AvgPooling2d: {"averagepooling"},
    Op.ArgMaxPooling2d: {"argmaxpooling"},
    Op.GlobalAvgPooling2d: {"mean", "meansquared"},
    Op.FullyConnected: {"fullyconnected", "dynamicfullyconnected"},
    Op.Conv2d: {"convolution", "fullyconnected"},
    Op.DepthwiseConv2d: {"convolution"},
    Op.ConvTranspose2d: {"deconvolution"},
    **{op: {"copy", "concatenate"} for op in CONCATENATIONS},
}
# The name of a chain of 8-bit elementwise nodes that became one table lookup.
_LOOKUP = "invalidunaryop"
_NEVER_DROPPED = WEIGHTED | POOLINGS | {Op.BatchMatrixMultiply, Op.Softmax, Op.GlobalAvgPooling2d}
_CLAMP_THEIR_OUTPUT = WEIGHTED | POOLINGS | {Op.Clamp}
_ADDED = {"convert", "packlh"}

_UNEXPECTED, _UNEXPLAINED, _RULED_OUT = 1, 3, 1000


def align(graph: Graph, operator_names: Sequence[str]) -> list[Node | None]:
    """For each operator its node, or None if XNNPACK added it."""
    names = [name.partition("(")[0].replace(" ", "").lower() for name in operator_names]
    return _cheapest_alignment(graph, _with_separate_clamps(_live_nodes(graph)), names)


def _cheapest_alignment(graph: Graph, nodes: Sequence[Node], names: Sequence[str]) -> list[Node | None]:
    expected_gone = _rewritten_away(graph, nodes)
    # The cheapest path through the grid of (nodes consumed, operators consumed). Ties go to the path furthest along.
    came_from: dict[tuple[int, int], tuple[int, int]] = {}
    frontier = [(0, 0, (0, 0), (0, 0))]
    end = (len(nodes), len(names))
    while end not in came_from:
        cost, _, cell, previous = heapq.heappop(frontier)
        if cell in came_from:
            continue
        came_from[cell] = previous
        i, j = cell
        moves = []
        if i < len(nodes):
            unexplained = _RULED_OUT if nodes[i].op in _NEVER_DROPPED else _UNEXPLAINED
            moves.append((0 if expected_gone[i] else unexplained, i + 1, j))
        if j < len(names):
            moves.append((_UNEXPECTED if names[j] in _ADDED else _UNEXPLAINED, i, j + 1))
        if i < len(nodes) and j < len(names) and _may_become(graph, nodes[i], names[j]):
            moves.append((_UNEXPECTED if expected_gone[i] else 0, i + 1, j + 1))
        for step, next_i, next_j in moves:
            heapq.heappush(frontier, (cost + step, -next_i - next_j, (next_i, next_j), cell))
    matches: list[Node | None] = [None] * len(names)
    cell = end
    while cell != (0, 0):
        i, j = came_from[cell]
        if cell == (i + 1, j + 1):
            matches[j] = nodes[i]
        cell = (i, j)
    return matches


def _may_become(graph: Graph, node: Node, name: str) -> bool:
    if name == _LOOKUP:
        return node.op not in _NEVER_DROPPED and graph.values[node.outputs[0]].quantization is not None
    return name in _NAMES.get(node.op, {node.op.name.lower()})


def _live_nodes(graph: Graph) -> list[Node]:
    needed = set(graph.outputs.values())
    live = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def _with_separate_clamps(nodes: Sequence[Node]) -> list[Node]:
    """XNNPACK applies the bounds of arithmetic and of means in an operator of their own."""
    expanded = []
    for node in nodes:
        expanded.append(node)
        if node.op not in _CLAMP_THEIR_OUTPUT and node.bounds not in (None, Bounds()):
            expanded.append(Node(Op.Clamp, node.outputs, node.outputs, debug_handle=node.debug_handle))
    return expanded


def _rewritten_away(graph: Graph, nodes: Sequence[Node]) -> list[bool]:
    uses = Counter(value_id for node in nodes for value_id in node.inputs)
    uses.update(graph.outputs.values())
    producers = {value_id: node for node in nodes for value_id in node.outputs if uses[value_id] == 1}
    consumers = {value_id: node for node in nodes for value_id in node.inputs if uses[value_id] == 1}
    return [_is_absorbed(graph, node, producers.get(node.inputs[0]), consumers.get(node.outputs[0])) for node in nodes]


def _is_absorbed(graph: Graph, node: Node, producer: Node | None, consumer: Node | None) -> bool:
    """`producer` and `consumer` are the node's neighbours, where the value between them has no other use."""
    if node.op is Op.Clamp:
        return producer is not None and producer.op in _CLAMP_THEIR_OUTPUT
    if node.op is Op.Copy:
        return producer is not None or consumer is not None
    if graph.values[node.outputs[0]].datatype is Datatype.QDINT8:
        return consumer is None or consumer.op is Op.FullyConnected
    if consumer is None:
        return False
    if node.op is Op.Square or (node.op is Op.Multiply and len(set(node.inputs)) == 1):
        return consumer.op is Op.GlobalAvgPooling2d
    if node.op is Op.StaticTranspose:
        return consumer.op is Op.BatchMatrixMultiply and consumer.inputs[1] == node.outputs[0]
    if isinstance(node.params, Pad):
        return node.params.padding_value == 0 and consumer.op in (Op.Conv2d, Op.DepthwiseConv2d)
    return node.op is Op.StaticReshape and isinstance(consumer.params, Reshape) and 0 not in consumer.params.new_shape
