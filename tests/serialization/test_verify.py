import math
from dataclasses import replace

import pytest

from tests.runtime.graph_cases import CASES
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import (
    SAME_PADDING,
    Bounds,
    Datatype,
    Graph,
    Named,
    Node,
    Op,
    PerChannel,
    PerTensor,
    PerToken,
    Value,
)
from xnnlower.serialization.shapes import infer_shapes
from xnnlower.serialization.verify import verify, verify_constant_lifetimes

NETWORK = "small_network"
MOVEMENT = "movement-int8"
DECONVOLUTION = "float_layer-ConvTranspose2d-float32-float32"
QUANTIZED = "static_quantized_layer-DepthwiseConv2d-QCINT8"
GROUPWISE = "groupwise_quantized_layer-named_scales"


def first(graph, op):
    return next(node for node in graph.nodes if node.op is op)


def with_node(name, op, **changes):
    graph = CASES[name]().graph
    old = first(graph, op)
    return replace(graph, nodes=tuple(replace(node, **changes) if node is old else node for node in graph.nodes))


def with_params(name, op, **changes):
    return with_node(name, op, params=replace(first(CASES[name]().graph, op).params, **changes))


def with_operand(name, op, operand, **changes):
    """Operands count through the inputs, and then the outputs."""
    graph = CASES[name]().graph
    node = first(graph, op)
    value_id = (*node.inputs, *node.outputs)[operand]
    return replace(graph, values=graph.values | {value_id: replace(graph.values[value_id], **changes)})


def chain(*nodes, constants=()):
    """Value 0 is the input, and the last node's result is the output. Every value is a 2x2 matrix."""
    ids = {value_id for node in nodes for value_id in (*node.inputs, *node.outputs)}
    values = {i: Value(Datatype.FP32, (2, 2), Named(str(i), 16) if i in constants else None) for i in ids}
    return Graph(nodes, values, {0: 0}, {1: nodes[-1].outputs[0]})


NEGATE = chain(Node(Op.Negate, (0,), (1,)))
ARGMAX = CASES["argmax_pooling"]().graph

FAULTS = {
    "has no output": replace(NEGATE, outputs={}),
    "both an input and an output": replace(NEGATE, outputs={0: 1}),
    "two of the delegate's arguments": replace(NEGATE, outputs={1: 1, 2: 0}),
    "outside the 4096": replace(NEGATE, outputs={4096: 1}),
    "does not exist": replace(NEGATE, outputs={1: 9}),
    "no node produces": replace(NEGATE, nodes=()),
    "nothing before it produces": chain(Node(Op.Negate, (1,), (2,)), Node(Op.Negate, (0,), (1,))),
    "already has a source": chain(Node(Op.Negate, (0,), (1,)), Node(Op.Abs, (0,), (1,))),
    "can't take 1 inputs": chain(Node(Op.Add, (0,), (1,))),
    "reads one Copy twice": chain(Node(Op.Copy, (0,), (1,)), Node(Op.Add, (1, 1), (2,))),
    "one of its outputs is unused": replace(ARGMAX, outputs={1: ARGMAX.outputs[1]}),
    "would ignore its output bounds": with_node(NETWORK, Op.Sigmoid, bounds=Bounds(0, 1)),
    "are not a range": with_node(NETWORK, Op.Clamp, bounds=Bounds(math.nan, 1)),
    "does not take the flags 0x2": with_node("batch_matrix_multiply-float32", Op.BatchMatrixMultiply, flags=2),
    "wrong kind of parameters": with_node(NETWORK, Op.Conv2d, params=None),
    "both SAME and explicit": with_node("pooling-float32", Op.AvgPooling2d, flags=SAME_PADDING),
    "would ignore its dilation": with_params("pooling-float32", Op.AvgPooling2d, dilation_width=2),
    r"stride \(0, 1\) is out of range": with_params(NETWORK, Op.Conv2d, stride_height=0),
    "needs a filter of": with_params(NETWORK, Op.Conv2d, kernel_width=2),
    "adjustment must be less": with_params(DECONVOLUTION, Op.ConvTranspose2d, adjustment_width=1),
    "padding leaves no output": with_params(DECONVOLUTION, Op.ConvTranspose2d, padding_left=9),
    "not a permutation": with_params(MOVEMENT, Op.StaticTranspose, perm=(0, 0, 1)),
    "only one size": with_params(MOVEMENT, Op.StaticReshape, new_shape=(0, 0)),
    "don't fill": with_params(MOVEMENT, Op.StaticReshape, new_shape=(0, 5)),
    "slice has rank 1": with_params(MOVEMENT, Op.StaticSlice, offsets=(0,), sizes=(1,)),
    "no axis 3": with_params(MOVEMENT, Op.Concatenate2, axis=3),
    "more than 4294967295 elements": with_params(MOVEMENT, Op.StaticConstantPad, pre_paddings=(2**20, 2**20, 0)),
    "quantized differently": with_operand(MOVEMENT, Op.StaticSlice, 1, quantization=PerTensor(1.0, 0)),
    "zero point 200": with_operand(MOVEMENT, Op.StaticSlice, 1, quantization=PerTensor(1.0, 200)),
    "scale 0.0 is not": with_operand(MOVEMENT, Op.StaticSlice, 1, quantization=PerTensor(0.0, 0)),
    "wrong kind of quantization": with_operand(MOVEMENT, Op.StaticSlice, 1, quantization=None),
    "no such node from FP32 to FP16": with_operand(NETWORK, Op.Sigmoid, 1, datatype=Datatype.FP16),
    "rank is 7": with_operand(NETWORK, Op.Sigmoid, 1, dims=(1,) * 7),
    "comes out as": with_operand(NETWORK, Op.Sigmoid, 1, dims=(144,)),
    "needs 576 bytes": with_operand(NETWORK, Op.Conv2d, 1, constant=Named("short", 575)),
    "don't broadcast": with_operand("binary-float32", Op.Add, 1, dims=(3, 2)),
    "needs a bias of": with_operand(DECONVOLUTION, Op.ConvTranspose2d, 2, dims=(5,)),
    "needs 6 scales": with_operand(QUANTIZED, Op.DepthwiseConv2d, 1, quantization=PerChannel((1.0,), 3)),
    "lie along axis 3": with_operand(QUANTIZED, Op.DepthwiseConv2d, 1, quantization=PerChannel((1.0,), 0)),
    "multiple of 32 that divides 48": with_operand(GROUPWISE, Op.FullyConnected, 1, dims=(6, 48)),
    "share a scale over 1 axes": with_operand(GROUPWISE, Op.FullyConnected, 0, quantization=PerToken(2)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message):
    with pytest.raises(FormatError, match=message):
        verify(FAULTS[message])


@pytest.mark.parametrize("name", CASES)
def test_inferred_shapes_are_those_of_numpy(name):
    graph = CASES[name]().graph
    verify(graph)
    assert infer_shapes(graph) == {value_id: value.dims for value_id, value in graph.values.items()}


def test_example_sizes_are_only_hints():
    graph = with_operand(NETWORK, Op.Sigmoid, 1, dims=(9, 9, 9, 9))
    verify(graph)
    assert infer_shapes(graph, {0: (1, 10, 3, 4)})[first(graph, Op.Sigmoid).outputs[0]] == (1, 10, 3, 4)


@pytest.mark.parametrize(
    ("nodes", "constants", "dangling"),
    [
        ([Node(Op.FullyConnected, (0, 5, 6), (1,))], {5, 6}, None),
        ([Node(Op.BatchMatrixMultiply, (0, 5), (1,))], {5}, None),
        ([Node(Op.BatchMatrixMultiply, (5, 0), (1,))], {5}, 5),
        ([Node(Op.Add, (0, 5), (1,))], {5}, 5),
        ([Node(Op.FullyConnected, (0, 0, 6), (1,))], {6}, 6),
        ([Node(Op.FullyConnected, (0, 5, 0), (1,))], {5}, 5),
        ([Node(Op.FullyConnected, (4, 5), (1,))], {4, 5}, 4),
        ([Node(Op.FullyConnected, (0, 5), (1,)), Node(Op.Multiply, (1, 5), (2,))], {5}, 5),
    ],
)
def test_only_packed_constants_outlive_loading(nodes, constants, dangling):
    graph = chain(*nodes, constants=constants)
    if dangling is None:
        assert verify_constant_lifetimes(graph) is None
    else:
        with pytest.raises(FormatError, match=f"constant value {dangling} at run time"):
            verify_constant_lifetimes(graph)
