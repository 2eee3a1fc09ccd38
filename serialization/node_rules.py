"""What a node must satisfy whatever its input shapes: arity, flags, parameters and datatypes."""

import math
from collections.abc import Sequence

from xnnlower.serialization import graph as wire
from xnnlower.serialization.blob_schema import NODE_LAYOUTS
from xnnlower.serialization.errors import require
from xnnlower.serialization.graph import BINARY, UNARY, WEIGHTED, Datatype, Node, Op, Value
from xnnlower.serialization.limits import MAX_WINDOW_EXTENT

_LEGACY_RESIZE = 0x4
_FLAGS = {
    Op.FullyConnected: wire.TRANSPOSE_WEIGHTS,
    Op.BatchMatrixMultiply: wire.TRANSPOSE_WEIGHTS,
    Op.Conv2d: wire.SAME_PADDING | wire.TRANSIENT_TABLE,
    Op.DepthwiseConv2d: wire.SAME_PADDING | wire.TRANSIENT_TABLE,
    Op.GlobalAvgPooling2d: wire.KEEP_DIMS,
    Op.StaticResizeBilinear2D: wire.ALIGN_CORNERS | _LEGACY_RESIZE | wire.TRANSIENT_TABLE,
    # The stock partitioner sets KEEP_DIMS on pooling nodes, where it means nothing.
    **dict.fromkeys(wire.POOLINGS, wire.SAME_PADDING | wire.KEEP_DIMS),
}
_HONOUR_BOUNDS = WEIGHTED | wire.POOLINGS | {Op.Add, Op.Subtract, Op.Multiply, Op.Div, Op.Clamp, Op.GlobalAvgPooling2d}

_FP32, _FP16, _BF16, _INT32 = Datatype.FP32, Datatype.FP16, Datatype.BF16, Datatype.INT32
_QINT8, _QUINT8, _QDINT8 = Datatype.QINT8, Datatype.QUINT8, Datatype.QDINT8
_QCINT8, _QCINT4, _QBINT4 = Datatype.QCINT8, Datatype.QCINT4, Datatype.QBINT4
_QINT32, _QCINT32 = Datatype.QINT32, Datatype.QCINT32

_FLOATS = frozenset({_FP32, _FP16})
_FLOATS_AND_BYTES = _FLOATS | {_QINT8, _QUINT8}
ARGUMENT_DATATYPES = _FLOATS_AND_BYTES | {_BF16, _INT32}

# Nodes that only move elements, so that quantization must be equal on all sides too.
_MOVERS = {
    **dict.fromkeys(
        wire.CONCATENATIONS | {Op.Copy, Op.StaticReshape, Op.StaticSlice, Op.StaticTranspose}, ARGUMENT_DATATYPES
    ),
    Op.StaticConstantPad: _FLOATS_AND_BYTES | {_BF16},
    Op.StaticResizeBilinear2D: _FLOATS_AND_BYTES,
    Op.MaxPooling2d: _FLOATS_AND_BYTES,
}
# Nodes with one datatype on all sides.
_UNIFORM = {
    **_MOVERS,
    **dict.fromkeys(UNARY | BINARY, _FLOATS_AND_BYTES | {_BF16}),
    **dict.fromkeys(BINARY | {Op.Abs, Op.Negate, Op.Clamp, Op.Square}, ARGUMENT_DATATYPES),
    Op.Softmax: _FLOATS,
    Op.AvgPooling2d: _FLOATS,
    Op.GlobalAvgPooling2d: _FLOATS_AND_BYTES,
}

# (input, filter, output) -> the datatypes that a bias may have.
_Signatures = dict[tuple[Datatype, Datatype, Datatype], set[Datatype]]
_EVERY_CONVOLUTION: _Signatures = {
    (_FP32, _FP32, _FP32): {_FP32},
    (_FP32, _FP16, _FP32): {_FP32, _FP16},
    (_FP16, _FP32, _FP16): {_FP32},
    (_QINT8, _QINT8, _QINT8): {_QINT32},
    (_QUINT8, _QUINT8, _QUINT8): {_QINT32},
    (_QINT8, _QCINT8, _QINT8): {_QCINT32},
}
_HALF: _Signatures = {(_FP16, _FP16, _FP16): {_FP16, _FP32}}
_SIGNATURES: dict[Op, _Signatures] = {
    Op.DepthwiseConv2d: _EVERY_CONVOLUTION | _HALF,
    Op.ConvTranspose2d: _EVERY_CONVOLUTION | {(_QDINT8, _QCINT8, _FP32): {_FP32}},
    Op.Conv2d: _EVERY_CONVOLUTION | _HALF | {(_QDINT8, _QCINT8, output): {_FP32} for output in _FLOATS},
    Op.FullyConnected: {
        **_EVERY_CONVOLUTION,
        **_HALF,
        **{(_QDINT8, weights, output): {_FP32} for weights in (_QCINT8, _QCINT4, _QBINT4) for output in _FLOATS},
        (_QINT8, _QCINT4, _QINT8): {_QCINT32},
        (_FP32, _QCINT8, _FP32): {_FP32},
        (_FP32, _QCINT4, _FP32): {_FP32},
        (_BF16, _BF16, _FP32): {_FP32},
        (_BF16, _BF16, _BF16): {_FP32},
    },
    Op.BatchMatrixMultiply: {
        (_FP32, _FP32, _FP32): set(),
        (_FP16, _FP16, _FP16): set(),
        (_BF16, _BF16, _FP32): set(),
        (_QINT8, _QINT8, _QINT8): set(),
    },
}


def check_arity(node: Node) -> None:
    layout = NODE_LAYOUTS[node.op]
    most = wire.COUNT_BY_CONCATENATE.get(node.op, len(layout.inputs))
    fewest = most - 1 if node.op in WEIGHTED else most
    require(fewest <= len(node.inputs) <= most, f"it can't take {len(node.inputs)} inputs")
    require(len(node.outputs) == len(layout.outputs), f"it can't have {len(node.outputs)} outputs")


def check_node(node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    require(not node.flags & ~_FLAGS.get(node.op, 0), f"it does not take the flags {node.flags:#x}")
    if node.bounds is not None:
        require(node.op in _HONOUR_BOUNDS, "it would ignore its output bounds")
        require(node.bounds.low <= node.bounds.high, f"its bounds {tuple(node.bounds)} are not a range")
    require(isinstance(node.params, NODE_LAYOUTS[node.op].params or type(None)), "it has the wrong kind of parameters")
    _check_params(node)
    _check_datatypes(node, inputs, outputs)


def _check_params(node: Node) -> None:
    match node.params:
        case wire.Window() as window:
            _check_window(node, window)
        case wire.ArgMaxPooling() as window:
            _check_paddings(window)
            _check_extents("kernel", window.kernel_height, window.kernel_width)
        case wire.Resize(new_height, new_width):
            _check_extents("new size", new_height, new_width)
            require(
                not (node.flags & wire.ALIGN_CORNERS and node.flags & _LEGACY_RESIZE),
                "it asks for two ways to place its samples",
            )
        case wire.Transpose(perm):
            _check_axes(perm)
            require(sorted(perm) == list(range(len(perm))), f"{list(perm)} is not a permutation")
        case wire.Reshape(new_shape):
            _check_axes(new_shape, fewest=0)
            require(new_shape.count(0) <= 1, "only one size can be inferred")
        case wire.Slice(first, second) | wire.Pad(first, second):
            _check_axes(first)
            _check_axes(second)
            require(len(first) == len(second), "its parameters differ in rank")
        case wire.Concatenate(axis):
            require(0 <= axis < wire.MAX_RANK, f"there is no axis {axis}")
        case wire.Elu(factor) | wire.LeakyRelu(factor):
            require(math.isfinite(factor), f"its factor is {factor}")


def _check_axes(numbers: Sequence[int], fewest: int = 1) -> None:
    require(fewest <= len(numbers) <= wire.MAX_RANK, f"it can't have rank {len(numbers)}")
    require(all(0 <= number < 2**32 for number in numbers), f"{list(numbers)} does not fit unsigned 32-bit fields")


def _check_extents(name: str, *numbers: int, least: int = 1) -> None:
    require(least <= min(numbers) and max(numbers) <= MAX_WINDOW_EXTENT, f"its {name} {numbers} is out of range")


def _check_paddings(window: wire.Padded) -> None:
    paddings = (window.padding_top, window.padding_right, window.padding_bottom, window.padding_left)
    _check_extents("padding", *paddings, least=0)


def _check_window(node: Node, window: wire.Window) -> None:
    _check_paddings(window)
    _check_extents("kernel", window.kernel_height, window.kernel_width)
    _check_extents("stride", window.stride_height, window.stride_width)
    if node.op is Op.AvgPooling2d:
        require({window.dilation_height, window.dilation_width} <= {0, 1}, "it would ignore its dilation")
    else:
        _check_extents("dilation", window.dilation_height, window.dilation_width)
    _check_extents("dilated kernel", window.extent_height, window.extent_width)
    require(not (node.flags & wire.SAME_PADDING and window.has_padding), "it has both SAME and explicit padding")
    if not isinstance(window, wire.Convolution):
        return
    channels = (window.groups, window.group_input_channels, window.group_output_channels)
    require(min(channels) > 0, "it has no channels")
    if node.op is Op.DepthwiseConv2d:
        require(window.group_output_channels % window.group_input_channels == 0, "its multiplier is not whole")
    if node.op is Op.ConvTranspose2d:
        fits = (
            0 <= window.adjustment_height < window.stride_height and 0 <= window.adjustment_width < window.stride_width
        )
        require(fits, "its adjustment must be less than its stride")


def _check_datatypes(node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    source, result = inputs[0], outputs[0]
    if node.op in _UNIFORM:
        sides = (*inputs, result)
        accepted = source.datatype in _UNIFORM[node.op] and all(side.datatype is source.datatype for side in sides)
    elif node.op is Op.Convert:
        dynamic = source.datatype in _FLOATS and result.datatype is _QDINT8
        accepted = dynamic or {source.datatype, result.datatype} <= ARGUMENT_DATATYPES
    elif node.op is Op.ArgMaxPooling2d:
        accepted = source.datatype is result.datatype is _FP32 and outputs[1].datatype in (_INT32, _FP32)
    else:
        biases = _SIGNATURES[node.op].get((source.datatype, inputs[1].datatype, result.datatype))
        accepted = biases is not None and all(bias.datatype in biases for bias in inputs[2:])
    require(accepted, f"XNNPACK has no such node from {_names(inputs)} to {_names(outputs)}")
    if node.op in _MOVERS:
        require(all(side.quantization == result.quantization for side in inputs), "its sides are quantized differently")
    if node.op in _SIGNATURES:
        _check_weights(node, inputs)


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.datatype.name for value in values)


def _check_weights(node: Node, inputs: Sequence[Value]) -> None:
    source, weights = inputs[:2]
    if node.op in WEIGHTED and any(value.constant is None for value in inputs[1:]):
        require(node.op not in wire.CONVOLUTIONS, "its filter and bias must be constants")
        alike = source.datatype in _FLOATS and all(value.datatype is source.datatype for value in inputs)
        require(alike, "a filter or bias that is not constant must have the input's float type")
    if isinstance(source.quantization, wire.PerToken):
        axes = 3 if node.op in wire.CONVOLUTIONS else 1
        require(source.quantization.num_nonbatch_dims == axes, f"its input must share a scale over {axes} axes")
    transposed = bool(node.flags & wire.TRANSPOSE_WEIGHTS)
    require(not (transposed and weights.datatype in (_QCINT4, _QBINT4)), "a 4-bit filter can't be transposed")
    match weights.quantization:
        case wire.PerChannel(_, channel_dim):
            axis = 3 if node.op is Op.DepthwiseConv2d else int(transposed)
            require(channel_dim == axis, f"its filter's scales must lie along axis {axis}")
        case wire.PerTensor(_, zero_point) if weights.datatype is _QINT8:
            require(zero_point == 0, "a QINT8 filter's zero point must be 0")
