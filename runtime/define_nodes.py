"""Each kind of node as a call to XNNPACK's `xnn_define_*` functions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from xnnlower.runtime.library import ffi, xnnpack
from xnnlower.serialization.blob_schema import NO_ID
from xnnlower.serialization.graph import CONCATENATIONS, WEIGHTED, Bounds, Convolution, Node, Op

# The C API's xnn_unary_operator and xnn_binary_operator.
_UNARY = {
    Op.Abs: 0,
    Op.ApproxGelu: 1,
    Op.Ceiling: 3,
    Op.Clamp: 4,
    Op.Cos: 6,
    Op.ELU: 7,
    Op.Exp: 8,
    Op.Floor: 9,
    Op.Gelu: 10,
    Op.Hardswish: 11,
    Op.LeakyReLU: 12,
    Op.Log: 13,
    Op.Negate: 14,
    Op.ReciprocalSquareRoot: 15,
    Op.Sigmoid: 16,
    Op.Sin: 17,
    Op.SquareRoot: 18,
    Op.Square: 19,
    Op.Tanh: 20,
}
_BINARY = {Op.Add: 0, Op.Subtract: 1, Op.Multiply: 2, Op.Div: 3, Op.Maximum: 4, Op.Minimum: 5, Op.PReLU: 8}
_WITH_RANK = {
    Op.StaticTranspose: "static_transpose",
    Op.StaticReshape: "static_reshape",
    Op.StaticSlice: "static_slice",
}
# With how many of the node's fields come before the bounds. Average pooling has no dilation.
_WITH_BOUNDS = {
    Op.MaxPooling2d: ("max_pooling_2d", 10),
    Op.AvgPooling2d: ("average_pooling_2d", 8),
    Op.GlobalAvgPooling2d: ("global_average_pooling_2d", 0),
    Op.FullyConnected: ("fully_connected", 0),
}
_PLAIN = {
    **dict.fromkeys(CONCATENATIONS, "concatenate"),
    Op.ArgMaxPooling2d: "argmax_pooling_2d",
    Op.StaticResizeBilinear2D: "static_resize_bilinear_2d",
    Op.StaticConstantPad: "static_constant_pad",
    Op.Convert: "convert",
    Op.Copy: "copy",
    Op.Softmax: "softmax",
    Op.BatchMatrixMultiply: "batch_matrix_multiply",
}


def define_node(subgraph: Any, node: Node, inputs: Sequence[int], outputs: Sequence[int]) -> int:
    """Add a node, given XNNPACK's ids of its values. Returns XNNPACK's status."""
    function, parameters = _function_and_parameters(node)
    operands: Sequence[Any] = inputs
    if node.op in WEIGHTED and len(inputs) == 2:
        operands = (*inputs, NO_ID)
    elif node.op in CONCATENATIONS:
        operands = (len(inputs), inputs)
    return getattr(xnnpack(), f"xnn_define_{function}")(subgraph, *parameters, *operands, *outputs, node.flags)


def _function_and_parameters(node: Node) -> tuple[str, tuple[Any, ...]]:
    bounds = node.bounds or Bounds()
    # The fields of each kind of parameters are declared in the order that the C API takes them.
    fields = dataclasses.astuple(node.params) if node.params else ()
    if node.op in _WITH_RANK:
        return _WITH_RANK[node.op], (len(fields[0]), *fields)
    if node.op in _WITH_BOUNDS:
        function, count = _WITH_BOUNDS[node.op]
        return function, (*fields[:count], *bounds)
    if isinstance(node.params, Convolution):
        function, parameters = _convolution(node.op, node.params)
        return function, (*parameters, *bounds)
    if node.op in _UNARY:
        return "unary", (_UNARY[node.op], (*fields, 0.0) if fields else bounds if node.op is Op.Clamp else ffi.NULL)
    if node.op in _BINARY:
        return "binary", (_BINARY[node.op], bounds)
    return _PLAIN[node.op], fields


def _convolution(op: Op, params: Convolution) -> tuple[str, tuple[int, ...]]:
    *window, groups, group_in, group_out, adjustment_height, adjustment_width = dataclasses.astuple(params)
    if op is Op.DepthwiseConv2d:
        return "depthwise_convolution_2d", (*window, group_out // group_in, groups)
    if op is Op.ConvTranspose2d:
        window[4:4] = adjustment_height, adjustment_width  # They follow the paddings.
    return "convolution_2d" if op is Op.Conv2d else "deconvolution_2d", (*window, groups, group_in, group_out)
