"""Small hand-built graphs that cover every node kind and datatype, each with its result worked out in numpy."""

import math
import zlib
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xnnlower.serialization.graph import (
    ALIGN_CORNERS,
    CONCATENATE_BY_COUNT,
    KEEP_DIMS,
    SAME_PADDING,
    TO_THE_END,
    TRANSPOSE_WEIGHTS,
    ArgMaxPooling,
    Bounds,
    Concatenate,
    Convolution,
    Datatype,
    Elu,
    Graph,
    Inline,
    LeakyRelu,
    Named,
    Node,
    Op,
    Pad,
    PerChannel,
    PerGroup,
    PerTensor,
    PerToken,
    Pooling,
    Reshape,
    Resize,
    Slice,
    Source,
    Transpose,
    Value,
)

BF16 = ml_dtypes.bfloat16
DATATYPES = {
    np.dtype(np.float32): Datatype.FP32,
    np.dtype(np.float16): Datatype.FP16,
    np.dtype(BF16): Datatype.BF16,
    np.dtype(np.int32): Datatype.INT32,
    np.dtype(np.int8): Datatype.QINT8,
    np.dtype(np.uint8): Datatype.QUINT8,
    np.dtype(np.bool_): Datatype.QUINT8,
}


@dataclass(frozen=True)
class Tensor:
    """A value's id, and the real numbers that it should hold."""

    id: int
    array: np.ndarray


class Case:
    """Builds a graph while it keeps track of the expected numbers."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.values, self.named_data = [], {}, {}
        self.inputs, self.expected = [], []
        self._input_ids, self._output_ids = [], []
        self.tolerance = 1e-4

    @property
    def graph(self):
        return Graph(
            tuple(self.nodes),
            dict(self.values),
            dict(enumerate(self._input_ids)),
            dict(enumerate(self._output_ids, len(self._input_ids))),
            {n.debug_handle: Source(n.op.name, f"layer{n.debug_handle}", "model.py:1") for n in self.nodes},
        )

    def normal(self, *shape, dtype=np.float32):
        return np.asarray(self.random.standard_normal(shape)).astype(dtype)

    def integers(self, low, high, *shape, dtype=np.int8):
        return self.random.integers(low, high, shape).astype(dtype)

    def input(self, array, quantization=None):
        tensor = self._add(Value(DATATYPES[array.dtype], array.shape, None, quantization), real(array, quantization))
        self._input_ids.append(tensor.id)
        self.inputs.append(array)
        return tensor

    def named(self, array):
        key = f"weights{len(self.named_data)}"
        self.named_data[key] = array.tobytes()
        return Named(key, array.nbytes)

    def constant(self, array, quantization=None, datatype=None, stored=None, inline=False):
        """`array` has the real numbers, and `stored` their quantized form if they have one."""
        stored = array if stored is None else stored
        constant = Inline(stored.tobytes()) if inline else self.named(stored)
        return self._add(Value(datatype or DATATYPES[stored.dtype], array.shape, constant, quantization), real(array))

    def node(self, op, inputs, result, params=None, flags=0, bounds=None, datatype=None, quantization=None):
        like = self.values[inputs[0].id]
        if datatype is None:
            datatype, quantization = like.datatype, quantization or like.quantization
        result = np.asarray(result if bounds is None else np.clip(result, *bounds))
        tensor = self._add(Value(datatype, result.shape, None, quantization), result)
        ids = tuple(operand.id for operand in inputs)
        self.nodes.append(Node(op, ids, (tensor.id,), params, flags, bounds, debug_handle=len(self.nodes) + 1))
        return tensor

    def output(self, *tensors):
        for tensor in tensors:
            self._output_ids.append(tensor.id)
            self.expected.append(tensor.array)

    def assert_matches(self, results):
        for result, expected, value_id in zip(results, self.expected, self._output_ids, strict=True):
            value = self.values[value_id]
            assert (result.shape, DATATYPES[result.dtype]) == (expected.shape, value.datatype)
            step = value.quantization.scale if value.quantization else 0
            found = real(result, value.quantization)
            np.testing.assert_allclose(found, expected, rtol=self.tolerance, atol=self.tolerance + 0.75 * step)

    def _add(self, value, array):
        value_id = 3 * len(self.values) + 1  # Ids need not be dense.
        self.values[value_id] = value
        return Tensor(value_id, array)


def real(array, quantization=None):
    array = array.astype(np.float64)
    return np.asarray((array - quantization.zero_point) * quantization.scale) if quantization else array


CASES = {}


def case(build, *arguments):
    name = "-".join([build.__name__, *(getattr(a, "name", None) or getattr(a, "__name__", str(a)) for a in arguments)])

    def make():
        built = Case(zlib.crc32(name.encode()))
        build(built, *arguments)
        return built

    CASES[name] = make
    return build


def cases(*variants):
    def register(build):
        for variant in variants:
            case(build, *(variant if isinstance(variant, tuple) else (variant,)))
        return build

    return register


def windows(image, window, fill):
    """[batch, height, width, channels, kernel height, kernel width]"""
    paddings = [(window.padding_top, window.padding_bottom), (window.padding_left, window.padding_right)]
    padded = np.pad(image, [(0, 0), *paddings, (0, 0)], constant_values=fill)
    views = sliding_window_view(padded, (window.extent_height, window.extent_width), axis=(1, 2))
    strided = views[:, :: window.stride_height, :: window.stride_width]
    return strided[..., :: window.dilation_height, :: window.dilation_width]


def convolve(image, weights, window):
    patches = np.split(windows(image, window, 0), window.groups, axis=3)
    groups = zip(patches, np.split(weights, window.groups), strict=True)
    return np.concatenate([np.einsum("nhwcyx,oyxc->nhwo", patch, group) for patch, group in groups], axis=3)


def pack_nibbles(integers):
    stored = np.pad(integers + 8, [(0, 0), (0, integers.shape[1] % 2)], constant_values=8).astype(np.uint8)
    return stored[:, ::2] | stored[:, 1::2] << 4


UNARY_FUNCTIONS = {
    Op.Abs: np.abs,
    Op.Negate: np.negative,
    Op.Ceiling: np.ceil,
    Op.Floor: np.floor,
    Op.Square: np.square,
    Op.Exp: np.exp,
    Op.Sin: np.sin,
    Op.Cos: np.cos,
    Op.Tanh: np.tanh,
    Op.Copy: np.copy,
    Op.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    Op.Hardswish: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    Op.Gelu: lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    Op.ApproxGelu: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Op.Softmax: lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}
POSITIVE_FUNCTIONS = {Op.SquareRoot: np.sqrt, Op.ReciprocalSquareRoot: lambda x: x**-0.5, Op.Log: np.log}
BINARY_FUNCTIONS = {
    Op.Add: np.add,
    Op.Subtract: np.subtract,
    Op.Multiply: np.multiply,
    Op.Div: np.divide,
    Op.Minimum: np.minimum,
    Op.Maximum: np.maximum,
    Op.PReLU: lambda x, slope: np.where(x > 0, x, x * slope),
}
TOLERANCES = {np.float32: 1e-4, np.float16: 2e-2, BF16: 5e-2}
WINDOW = {"kernel_height": 3, "kernel_width": 2, "stride_height": 2, "padding_top": 1, "padding_right": 1}


@cases(np.float32, np.float16)
def unary(c, dtype):
    c.tolerance = TOLERANCES[dtype]
    x = c.input(c.normal(3, 7, dtype=dtype))
    positive = c.input((np.abs(c.normal(5)) + 0.5).astype(dtype))
    c.output(*(c.node(op, [x], function(x.array)) for op, function in UNARY_FUNCTIONS.items()))
    c.output(*(c.node(op, [positive], function(positive.array)) for op, function in POSITIVE_FUNCTIONS.items()))
    c.output(c.node(Op.Clamp, [x], x.array, bounds=Bounds(-0.5, 0.25)))
    c.output(c.node(Op.ELU, [x], np.where(x.array > 0, x.array, 0.5 * np.expm1(x.array)), Elu(0.5)))
    c.output(c.node(Op.LeakyReLU, [x], np.where(x.array > 0, x.array, 0.25 * x.array), LeakyRelu(0.25)))


@cases(np.float32, np.float16)
def binary(c, dtype):
    c.tolerance = TOLERANCES[dtype]
    x, y = c.input(c.normal(2, 1, 5, dtype=dtype)), c.input(c.normal(3, 1, dtype=dtype))
    c.output(*(c.node(op, [x, y], function(x.array, y.array)) for op, function in BINARY_FUNCTIONS.items()))
    c.output(c.node(Op.Add, [x, y], x.array + y.array, bounds=Bounds(low=0.0)))
    c.output(c.node(Op.Multiply, [x, x], x.array**2))


@case
def scalars_and_unpacked_constants(c):
    x, scalar = c.input(c.normal(4)), c.input(c.normal())
    inline, named = c.constant(c.normal(4), inline=True), c.constant(c.normal(3, 1))
    total = c.node(Op.Add, [x, inline], x.array + inline.array)
    c.output(total, c.node(Op.Multiply, [total, named], total.array * named.array))
    c.output(c.node(Op.Exp, [scalar], np.exp(scalar.array)))
    one = c.node(Op.StaticSlice, [x], x.array[2:3], Slice((2,), (1,)))
    c.output(c.node(Op.StaticReshape, [one], x.array[2], Reshape(())))


@case
def integers_and_booleans(c):
    x, y = c.input(c.integers(-9, 9, 2, 3, dtype=np.int32)), c.input(c.integers(-9, 9, 3, dtype=np.int32))
    mask = c.input(c.integers(0, 2, 5, dtype=np.bool_), PerTensor(1.0, 0))
    c.output(c.node(Op.Multiply, [x, y], x.array * y.array))
    c.output(*(c.node(Op.Convert, [source], source.array, datatype=Datatype.FP32) for source in (x, mask)))


@case
def conversions(c):
    c.tolerance = 1e-2
    x = c.input(c.normal(2, 9))
    targets = {
        Datatype.FP16: None,
        Datatype.BF16: None,
        Datatype.QINT8: PerTensor(0.0625, -3),
        Datatype.QUINT8: PerTensor(0.0625, 120),
    }
    c.output(*(c.node(Op.Convert, [x], x.array, datatype=to, quantization=q) for to, q in targets.items()))
    c.output(c.node(Op.Convert, [x], np.rint(x.array), datatype=Datatype.INT32))
    brain = c.input(c.normal(5, dtype=BF16))
    c.output(c.node(Op.Convert, [brain], brain.array, datatype=Datatype.FP32))


@cases(np.float32, np.float16, np.int8)
def movement(c, dtype):
    if dtype is np.int8:
        x = c.input(c.integers(-100, 100, 2, 3, 4), PerTensor(0.25, 1))
    else:
        x = c.input(c.normal(2, 3, 4, dtype=dtype))
    turned = c.node(Op.StaticTranspose, [x], x.array.transpose(2, 0, 1), Transpose((2, 0, 1)))
    c.output(c.node(Op.StaticReshape, [turned], turned.array.reshape(-1, 3), Reshape((0, 3))))
    c.output(c.node(Op.StaticSlice, [x], x.array[:, 1:, 1:3], Slice((0, 1, 1), (0, TO_THE_END, 2))))
    padded = np.pad(x.array, [(0, 1), (2, 0), (1, 1)], constant_values=1.5)
    c.output(c.node(Op.StaticConstantPad, [x], padded, Pad((0, 2, 1), (1, 0, 1), 1.5)))
    for count, op in CONCATENATE_BY_COUNT.items():
        c.output(c.node(op, [x] * count, np.concatenate([x.array] * count, count % 3), Concatenate(count % 3)))


@case
def empty(c):
    x, y = c.input(c.normal(0, 3)), c.input(c.normal(2, 3))
    negated = c.node(Op.Negate, [x], -x.array)
    c.output(negated, c.node(Op.Concatenate2, [negated, y], y.array, Concatenate(0)))


@cases(np.float32, np.float16)
def pooling(c, dtype):
    c.tolerance = TOLERANCES[dtype]
    x = c.input(c.normal(2, 7, 6, 3, dtype=dtype))
    window, dilated = Pooling(**WINDOW), Pooling(**WINDOW, dilation_width=2)
    c.output(c.node(Op.MaxPooling2d, [x], windows(x.array, dilated, -np.inf).max((4, 5)), dilated))
    average = np.nanmean(windows(x.array, window, np.nan), (4, 5))
    c.output(c.node(Op.AvgPooling2d, [x], average, window, bounds=Bounds(-0.25, 0.5)))
    whole = Pooling(kernel_height=16, stride_height=16)
    c.output(c.node(Op.MaxPooling2d, [x], x.array.max(1, keepdims=True), whole, SAME_PADDING))
    c.output(c.node(Op.GlobalAvgPooling2d, [x], x.array.mean((1, 2))))
    c.output(c.node(Op.GlobalAvgPooling2d, [x], x.array.mean((1, 2), keepdims=True), flags=KEEP_DIMS))


@case
def argmax_pooling(c):
    x = c.input(c.normal(1, 4, 6, 3))
    tiles = x.array.reshape(1, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 4, 2).reshape(1, 2, 2, 3, 6)
    values = c.node(Op.ArgMaxPooling2d, [x], tiles.max(-1), ArgMaxPooling(kernel_height=2, kernel_width=3))
    indices = c._add(Value(Datatype.INT32, values.array.shape), tiles.argmax(-1))
    c.nodes[-1] = replace(c.nodes[-1], outputs=(values.id, indices.id))
    c.output(values, indices)


@case
def resize(c):
    x = c.input(c.normal(1, 3, 4, 2))
    expected = x.array
    for axis, size in ((1, 5), (2, 9)):
        old = np.arange(expected.shape[axis])
        weights = np.maximum(1 - np.abs(np.linspace(0, old[-1], size)[:, None] - old), 0)
        expected = np.moveaxis(np.tensordot(weights, expected, (1, axis)), 0, axis)
    c.output(c.node(Op.StaticResizeBilinear2D, [x], expected, Resize(5, 9), ALIGN_CORNERS))


@cases(np.float32, np.float16)
def batch_matrix_multiply(c, dtype):
    c.tolerance = TOLERANCES[dtype]
    x, y = c.input(c.normal(2, 1, 3, 5, dtype=dtype)), c.input(c.normal(3, 4, 5, dtype=dtype))
    weights = c.constant(c.normal(5, 6, dtype=dtype))
    c.output(c.node(Op.BatchMatrixMultiply, [x, y], x.array @ y.array.swapaxes(1, 2), flags=TRANSPOSE_WEIGHTS))
    c.output(c.node(Op.BatchMatrixMultiply, [x, weights], x.array @ weights.array))


@case
def fully_connected_with_variable_weights(c):
    x, weights, bias = c.input(c.normal(3, 5)), c.input(c.normal(5, 4)), c.constant(c.normal(4))
    c.output(c.node(Op.FullyConnected, [x, weights, bias], x.array @ weights.array + bias.array, None, 1))


@cases(Datatype.FP32, Datatype.BF16)
def fully_connected_bf16(c, result):
    c.tolerance = TOLERANCES[BF16]
    x, weights = c.input(c.normal(3, 8, dtype=BF16)), c.constant(c.normal(4, 8, dtype=BF16))
    c.output(c.node(Op.FullyConnected, [x, weights], x.array @ weights.array.T, datatype=result))


def deconvolve(image, weights, window):
    spread = np.zeros((image.shape[0], 2 * image.shape[1] - 1, *image.shape[2:]))
    spread[:, ::2] = image
    full = replace(window, stride_height=1, padding_top=1, padding_bottom=3, padding_left=1, padding_right=0)
    return convolve(spread, weights[:, ::-1, ::-1], full)


def weighted_layer(op):
    """Input shape, filter shape, parameters, and the layer's function of input and filter."""
    if op is Op.FullyConnected:
        return (2, 3, 64), (6, 64), None, lambda x, w: x @ w.T
    if op is Op.DepthwiseConv2d:
        window = Convolution(**WINDOW, groups=3, group_input_channels=1, group_output_channels=2)
        return (2, 7, 6, 3), (1, 3, 2, 6), window, lambda x, w: convolve(x, w.transpose(3, 1, 2, 0), window)
    window = Convolution(**WINDOW, groups=2, group_input_channels=2, group_output_channels=3)
    if op is Op.Conv2d:
        window = replace(window, dilation_width=2)
        return (2, 7, 6, 4), (6, 3, 2, 2), window, lambda x, w: convolve(x, w, window)
    window = replace(window, adjustment_height=1)
    return (2, 4, 5, 4), (6, 3, 2, 2), window, lambda x, w: deconvolve(x, w, window)


LAYERS = (Op.FullyConnected, Op.Conv2d, Op.DepthwiseConv2d, Op.ConvTranspose2d)


@cases(
    *((op, np.float32, dtype) for op in LAYERS for dtype in (np.float32, np.float16)),
    *((op, np.float16, np.float16) for op in LAYERS[:3]),
)
def float_layer(c, op, dtype, weights_dtype):
    c.tolerance = TOLERANCES[dtype] * 2
    shape, filter_shape, params, function = weighted_layer(op)
    x = c.input(c.normal(*shape, dtype=dtype))
    weights = c.constant(c.normal(*filter_shape, dtype=weights_dtype))
    bias = c.constant(c.normal(6, dtype=weights_dtype), inline=True)
    product = function(x.array, weights.array)
    c.output(c.node(op, [x, weights, bias], product + bias.array, params, bounds=Bounds(-1.0, 2.0)))
    c.output(c.node(op, [x, weights], product, params))


def channelwise_filter(c, op, filter_shape, datatype, named_scales=True):
    axis = 3 if op is Op.DepthwiseConv2d else 0
    integers = c.integers(-8, 8, *filter_shape)
    scales = (c.integers(1, 9, 6) / 64).astype(np.float32)
    array = np.moveaxis(np.moveaxis(integers, axis, -1) * scales, -1, axis)
    quantization = PerChannel(c.named(scales) if named_scales else tuple(scales.tolist()), axis)
    stored = pack_nibbles(integers) if datatype is Datatype.QCINT4 else integers
    return c.constant(array, quantization, datatype, stored), scales


@cases(*((op, datatype) for op in LAYERS for datatype in (Datatype.QINT8, Datatype.QUINT8, Datatype.QCINT8)))
def static_quantized_layer(c, op, datatype):
    shape, filter_shape, params, function = weighted_layer(op)
    dtype, middle = (np.uint8, 128) if datatype is Datatype.QUINT8 else (np.int8, 0)
    x = c.input(c.integers(middle - 20, middle + 20, *shape, dtype=dtype), PerTensor(0.125, middle + 2))
    stored_bias = c.integers(-50, 50, 6, dtype=np.int32)
    if datatype is Datatype.QCINT8:
        weights, scales = channelwise_filter(c, op, filter_shape, datatype, named_scales=False)
        quantization = PerChannel(tuple((scales / 8).tolist()), 0)
        bias = c.constant(stored_bias * scales / 8, quantization, Datatype.QCINT32, stored_bias)
    else:
        stored, quantization = c.integers(middle - 8, middle + 8, *filter_shape, dtype=dtype), PerTensor(0.0625, middle)
        weights = c.constant(real(stored, quantization), quantization, stored=stored)
        bias = c.constant(stored_bias / 128, PerTensor(1 / 128, 0), Datatype.QINT32, stored_bias)
    result = function(x.array, weights.array) + bias.array
    c.output(c.node(op, [x, weights, bias], result, params, quantization=PerTensor(0.25, middle - 5)))


def dynamically_quantized(c, shape, axes):
    # Every row spans the same 255 steps, so that quantizing it loses nothing.
    integers = c.integers(-128, 128, *shape)
    integers[..., :2] = -128, 127
    x = c.input((integers / 64).astype(np.float32))
    return c.node(Op.Convert, [x], x.array, datatype=Datatype.QDINT8, quantization=PerToken(axes))


@cases(
    (Op.FullyConnected, Datatype.QCINT8),
    (Op.FullyConnected, Datatype.QCINT4),
    (Op.Conv2d, Datatype.QCINT8),
    (Op.ConvTranspose2d, Datatype.QCINT8),
)
def dynamic_quantized_layer(c, op, datatype):
    c.tolerance = 1e-3
    shape, filter_shape, params, function = weighted_layer(op)
    x = dynamically_quantized(c, shape, 1 if op is Op.FullyConnected else 3)
    weights, _ = channelwise_filter(c, op, filter_shape, datatype)
    bias = c.constant(c.normal(6))
    result = function(x.array, weights.array) + bias.array
    c.output(c.node(op, [x, weights, bias], result, params, datatype=Datatype.FP32))


@cases("named_scales", "listed_scales")
def groupwise_quantized_layer(c, form):
    c.tolerance = 1e-2
    x = dynamically_quantized(c, (3, 64), 1)
    integers, scales = c.integers(-8, 8, 6, 64), c.integers(1, 9, 6, 2) / 64
    stored_scales = c.named(scales.astype(BF16)) if form == "named_scales" else tuple(scales.ravel().tolist())
    array = integers * scales.repeat(32, axis=1)
    weights = c.constant(array, PerGroup(stored_scales, 0, 32), Datatype.QBINT4, pack_nibbles(integers))
    c.output(c.node(Op.FullyConnected, [x, weights], x.array @ array.T, datatype=Datatype.FP32))


@cases(Datatype.QCINT8, Datatype.QCINT4)
def weight_only_quantized_layer(c, datatype):
    x = c.input(c.normal(3, 33))
    weights, _ = channelwise_filter(c, Op.FullyConnected, (6, 33), datatype)
    c.output(c.node(Op.FullyConnected, [x, weights], x.array @ weights.array.T))


@case
def quantized_arithmetic(c):
    x = c.input(c.integers(-40, 40, 1, 4, 4, 3), PerTensor(0.0625, 3))
    y = c.input(c.integers(-40, 40, 3), PerTensor(0.03125, -2))
    wide = PerTensor(0.125, -1)
    for op in (Op.Add, Op.Subtract, Op.Multiply):
        c.output(c.node(op, [x, y], BINARY_FUNCTIONS[op](x.array, y.array), quantization=wide))
    c.output(c.node(Op.Tanh, [x], np.tanh(x.array), quantization=PerTensor(1 / 64, 0)))
    c.output(c.node(Op.GlobalAvgPooling2d, [x], x.array.mean((1, 2))))
    window = Pooling(**WINDOW)
    c.output(c.node(Op.MaxPooling2d, [x], windows(x.array, window, -np.inf).max((4, 5)), window))


@case
def small_network(c):
    """Has each chain that XNNPACK rewrites: a pad, a clamp and a reshape vanish, and a clamp appears."""
    x = c.input(c.normal(1, 6, 6, 4))
    widths = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = c.node(Op.StaticConstantPad, [x], np.pad(x.array, widths), Pad((0, 1, 1, 0), (0, 1, 1, 0), 0.0))
    for kernel in (3, 1):
        window = Convolution(kernel_height=kernel, kernel_width=kernel, group_input_channels=4, group_output_channels=4)
        weights = c.constant(c.normal(4, kernel, kernel, 4) / 4)
        x = c.node(Op.Conv2d, [x, weights], convolve(x.array, weights.array, window), window)
        x = c.node(Op.Clamp, [x], x.array, bounds=Bounds(0.0, 6.0))
    y = c.node(Op.Sigmoid, [x], UNARY_FUNCTIONS[Op.Sigmoid](x.array))
    x = c.node(Op.Add, [x, y], x.array + y.array, bounds=Bounds(0.0, 2.0))
    x = c.node(Op.Square, [x], x.array**2)
    x = c.node(Op.GlobalAvgPooling2d, [x], x.array.mean((1, 2)))
    x = c.node(Op.StaticReshape, [x], x.array.reshape(4), Reshape((4,)))
    x = c.node(Op.StaticReshape, [x], x.array.reshape(2, 2), Reshape((2, 2)))
    weights = c.constant(c.normal(5, 2))
    c.output(c.node(Op.FullyConnected, [x, weights], x.array @ weights.array.T))
