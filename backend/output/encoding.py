"""Numbers a finished graph's values and nodes for the wire format."""

import dataclasses
from collections.abc import Sequence

from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.layers import filter_of
from xnnlower.backend.ir.sizes import Varying, example_shape
from xnnlower.backend.output.packing import Packer, Stored, is_worth_inlining
from xnnlower.backend.reading.calls import source_of
from xnnlower.serialization import graph as wire
from xnnlower.serialization.graph import Op


@dataclasses.dataclass(frozen=True)
class Encoded:
    graph: wire.Graph
    named_data: dict[str, Stored]
    debug_handles: dict[int, tuple[int, ...]]  # From each node's handle to those of the FX nodes that it computes.


def encode(outputs: Sequence[Node], input_count: int, source_map: bool = False, may_inline: bool = False) -> Encoded:
    order = in_order(outputs)
    packer = Packer(may_inline and is_worth_inlining([node.params for node in order if node.op is Virtual.CONSTANT]))
    values: list[wire.Value] = []
    ids: dict[Node, int] = {}
    packed: dict[tuple[object, ...], list[int]] = {}
    nodes: list[wire.Node] = []
    handles: dict[tuple[object, ...], int] = {}
    sources, debug_handles = {}, {}

    def define(value: wire.Value) -> int:
        values.append(value)
        return len(values) - 1

    for node in order:
        if node.op is Virtual.INDICES:
            ids[node] = ids[node.source] + 1
        if node.op in (Virtual.CONSTANT, Virtual.INDICES):
            continue
        ids[node] = define(wire.Value(node.type.datatype, example_shape(node.shape), None, node.type.quantization))
        if node.op is Virtual.INPUT:
            continue
        assert isinstance(node.op, Op), f"{node} was left in the graph"
        results = [ids[node]]
        if node.op is Op.ArgMaxPooling2d:
            results.append(define(wire.Value(wire.Datatype.INT32, example_shape(node.shape))))
        inputs, flags = [ids[source] for source in node.inputs if source in ids], node.flags
        if len(inputs) < len(node.inputs):
            transposed = _is_stored_transposed(node)
            use = node.op, node.inputs[1:], node.params, node.flags, node.source.type, node.type
            if use not in packed:
                packed[use] = [define(value) for value in packer.values(node, transposed)]
            inputs, flags = inputs + packed[use], flags | wire.TRANSPOSE_WEIGHTS * transposed
        if node.origins not in handles:
            handle = handles[node.origins] = len(handles)
            known = sorted({origin.meta["debug_handle"] for origin in node.origins if "debug_handle" in origin.meta})
            if known:
                debug_handles[handle] = tuple(known)
            if source_map and node.origins:
                sources[handle] = source_of(node.origins[0])
        nodes.append(
            wire.Node(node.op, tuple(inputs), tuple(results), _params(node), flags, node.bounds, handles[node.origins])
        )
    graph = wire.Graph(
        nodes=tuple(nodes),
        values=dict(enumerate(values)),
        inputs=dict(sorted((node.params, ids[node]) for node in order if node.op is Virtual.INPUT)),
        outputs={position: ids[node] for position, node in enumerate(outputs, input_count)},
        sources=sources,
    )
    scales = (getattr(value.quantization, "scales", None) for value in values)
    used = (each.key for each in (*(value.constant for value in values), *scales) if isinstance(each, wire.Named))
    return Encoded(graph, {key: packer.named_data[key] for key in used}, debug_handles)


def _is_stored_transposed(layer: Node) -> bool:
    """A tied weight that one linear reads transposed keeps the bytes that the other linear stores."""
    if layer.op is not Op.FullyConnected or layer.source.type != FLOAT:
        return False
    filter = filter_of(layer)
    plain = filter.scales is None and filter.values.element_size() == 4
    return filter.shared and plain and not filter.values.is_contiguous() and filter.values.T.is_contiguous()


def _params(node: Node) -> wire.Params | None:
    if node.op is Op.StaticReshape:
        return wire.Reshape(tuple(0 if isinstance(size, Varying) else size for size in node.shape))
    return node.params
