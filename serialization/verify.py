"""Checks a whole graph before it is written, and before XNNPACK sees one that was read."""

from xnnlower.serialization.blob_schema import NO_ID
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.graph import WEIGHTED, Datatype, Graph, Node, Op
from xnnlower.serialization.limits import MAX_ARGUMENTS, MAX_NODES, MAX_VALUES
from xnnlower.serialization.node_rules import ARGUMENT_DATATYPES, check_arity, check_node
from xnnlower.serialization.shapes import infer_shapes
from xnnlower.serialization.value_rules import check_value


def verify(graph: Graph, exact_shapes: bool = False) -> None:
    """Raise FormatError unless the graph is one that XNNPACK can run at its inputs' example sizes."""
    require(len(graph.nodes) <= MAX_NODES, f"the graph has more than {MAX_NODES} nodes")
    require(len(graph.values) <= MAX_VALUES, f"the graph has more than {MAX_VALUES} values")
    _check_values(graph)
    _check_arguments(graph)
    _check_nodes(graph)
    _check_known_crashes(graph)
    _check_shapes(graph, exact_shapes)


def verify_for_writing(graph: Graph) -> None:
    """As `verify`, with what we ask of our own graphs alone: the stock partitioner's declare shapes loosely."""
    verify(graph, exact_shapes=True)
    verify_constant_lifetimes(graph)


def verify_constant_lifetimes(graph: Graph) -> None:
    """Raise FormatError if XNNPACK would keep a pointer to a constant.

    ExecuTorch frees a delegate's constants once it is loaded, so only those that XNNPACK packs are safe.
    """
    for index, node in enumerate(graph.nodes):
        packed = packed_operands(graph, node)
        for operand, value_id in enumerate(node.inputs):
            if graph.values[value_id].constant is not None and operand not in packed:
                raise FormatError(
                    f"node {index} ({node.op.name}) reads the constant value {value_id} at run time, after ExecuTorch "
                    "has freed it; pass it as a delegate input or fold it into packed weights"
                )


def packed_operands(graph: Graph, node: Node) -> range:
    """The positions among a node's inputs that XNNPACK copies when it creates the runtime."""
    weights = [graph.values[value_id] for value_id in node.inputs[1:]]
    packs = node.op in WEIGHTED or (node.op is Op.BatchMatrixMultiply and weights[0].datatype is Datatype.FP32)
    if packs and all(value.constant is not None for value in weights):
        return range(1, len(node.inputs))
    return range(0)


def _check_values(graph: Graph) -> None:
    for value_id, value in graph.values.items():
        try:
            require(0 <= value_id < NO_ID, "its id is out of range")
            check_value(value)
        except FormatError as error:
            raise FormatError(f"value {value_id}: {error}") from None


def _check_arguments(graph: Graph) -> None:
    require(bool(graph.outputs), "the graph has no output")
    require(not graph.inputs.keys() & graph.outputs.keys(), "an argument is both an input and an output")
    seen = set()
    for position, value_id in (*graph.inputs.items(), *graph.outputs.items()):
        require(
            0 <= position < MAX_ARGUMENTS, f"argument {position} is outside the {MAX_ARGUMENTS} a delegate may have"
        )
        require(value_id in graph.values, f"argument {position} is value {value_id}, which does not exist")
        require(value_id not in seen, f"value {value_id} is two of the delegate's arguments")
        seen.add(value_id)
        value = graph.values[value_id]
        require(value.constant is None, f"argument {position} is a constant")
        require(value.datatype in ARGUMENT_DATATYPES, f"argument {position} can't be {value.datatype.name}")


def _check_nodes(graph: Graph) -> None:
    ready = {value_id for value_id, value in graph.values.items() if value.constant is not None}
    ready.update(graph.inputs.values())
    for index, node in enumerate(graph.nodes):
        try:
            check_arity(node)
            for value_id in node.inputs:
                require(value_id in ready, f"it reads value {value_id}, which nothing before it produces")
            for value_id in node.outputs:
                require(value_id in graph.values, f"it writes value {value_id}, which does not exist")
                require(value_id not in ready, f"it writes value {value_id}, which already has a source")
                ready.add(value_id)
            check_node(node, [graph.values[i] for i in node.inputs], [graph.values[i] for i in node.outputs])
        except FormatError as error:
            raise FormatError(f"node {index} ({node.op.name}): {error}") from None
    for position, value_id in graph.outputs.items():
        require(value_id in ready, f"no node produces the output at argument {position}")


def _check_known_crashes(graph: Graph) -> None:
    """Two patterns that are well formed, but crash XNNPACK."""
    outputs = set(graph.outputs.values())
    read = {value_id for node in graph.nodes for value_id in node.inputs}
    internal_copies = {node.outputs[0] for node in graph.nodes if node.op is Op.Copy} - outputs
    for index, node in enumerate(graph.nodes):
        if any(value_id in internal_copies and node.inputs.count(value_id) > 1 for value_id in node.inputs):
            raise FormatError(f"node {index} ({node.op.name}): it reads one Copy twice, which crashes XNNPACK")
        if node.op is Op.ArgMaxPooling2d and not all(i in read or i in outputs for i in node.outputs):
            raise FormatError(f"node {index} ({node.op.name}): one of its outputs is unused, which crashes XNNPACK")


def _check_shapes(graph: Graph, exact: bool) -> None:
    for value_id, shape in infer_shapes(graph).items():
        declared = graph.values[value_id].dims
        # The stock partitioner declares a scalar as one element of rank 1.
        same_rank = len(declared) == len(shape) or {declared, shape} == {(), (1,)}
        matches = declared == shape if exact else same_rank
        require(matches, f"value {value_id} is declared as {list(declared)}, but comes out as {list(shape)}")
