"""Each kind of node as a call to XNNPACK's `xnn_define_*` functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xnnlower.runtime.library import ffi, xnnpack
from xnnlower.serialization.blob_schema import NO_ID
from xnnlower.serialization.graph import (
    WEIGHTED,
    ArgMaxPooling,
    Bounds,
    Concatenate,
    Convolution,
    Elu,
    LeakyRelu,
    Node,
    Op,
    Pad,
    Padded,
    Pooling,
    Reshape,
    Resize,
    Slice,
    Transpose,
    Window,
)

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
_WITHOUT_PARAMETERS = {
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
    elif isinstance(node.params, Concatenate):
        operands = (len(inputs), inputs)
    return getattr(xnnpack(), f"xnn_define_{function}")(subgraph, *parameters, *operands, *outputs, node.flags)


def _function_and_parameters(node: Node) -> tuple[str, tuple[Any, ...]]:
    bounds = node.bounds or Bounds()
    match node.params:
        case Convolution() as convolution:
            function, parameters = _convolution(node.op, convolution)
            return function, (*parameters, *bounds)
        case Pooling() as window if node.op is Op.MaxPooling2d:
            return "max_pooling_2d", (*_paddings(window), *_window(window), *bounds)
        case Pooling() as window:
            kernel_and_stride = _window(window)[:4]
            return "average_pooling_2d", (*_paddings(window), *kernel_and_stride, *bounds)
        case ArgMaxPooling() as window:
            return "argmax_pooling_2d", (*_paddings(window), window.kernel_height, window.kernel_width)
        case Resize(new_height, new_width):
            return "static_resize_bilinear_2d", (new_height, new_width)
        case Pad(before, after, value):
            return "static_constant_pad", (before, after, value)
        case Transpose(perm):
            return "static_transpose", (len(perm), perm)
        case Reshape(new_shape):
            return "static_reshape", (len(new_shape), new_shape)
        case Slice(offsets, sizes):
            return "static_slice", (len(offsets), offsets, sizes)
        case Concatenate(axis):
            return "concatenate", (axis,)
        case Elu(factor) | LeakyRelu(factor):
            return "unary", (_UNARY[node.op], (factor, 0.0))
    if node.op in _UNARY:
        return "unary", (_UNARY[node.op], bounds if node.op is Op.Clamp else ffi.NULL)
    if node.op in _BINARY:
        return "binary", (_BINARY[node.op], bounds)
    if node.op is Op.FullyConnected:
        return "fully_connected", bounds
    if node.op is Op.GlobalAvgPooling2d:
        return "global_average_pooling_2d", bounds
    return _WITHOUT_PARAMETERS[node.op], ()


def _convolution(op: Op, window: Convolution) -> tuple[str, tuple[int, ...]]:
    if op is Op.DepthwiseConv2d:
        multiplier = window.group_output_channels // window.group_input_channels
        return "depthwise_convolution_2d", (*_paddings(window), *_window(window), multiplier, window.groups)
    channels = (window.groups, window.group_input_channels, window.group_output_channels)
    if op is Op.ConvTranspose2d:
        adjustments = (window.adjustment_height, window.adjustment_width)
        return "deconvolution_2d", (*_paddings(window), *adjustments, *_window(window), *channels)
    return "convolution_2d", (*_paddings(window), *_window(window), *channels)


def _paddings(window: Padded) -> tuple[int, ...]:
    return window.padding_top, window.padding_right, window.padding_bottom, window.padding_left


def _window(window: Window) -> tuple[int, ...]:
    return (
        *(window.kernel_height, window.kernel_width),
        *(window.stride_height, window.stride_width),
        *(window.dilation_height, window.dilation_width),
    )
