"""Turns a float node between quantized values into one integer node, where XNNPACK has the kernel."""

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, MOVEMENT, Type, Virtual
from xnnlower.backend.ir.layers import (
    averaging_convolution,
    bias_of,
    channel_scales,
    filter_of,
    fits_int4,
    is_widening,
)
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import UNARY, WEIGHTED, Datatype, Op, PerTensor, PerToken

BLOCK_MULTIPLE = 32
_SIGMOID_SATURATION = 6.3  # Beyond this, a sigmoid is within half a step of 0 or 1 in 8 bits.


def _parameters(node: Node) -> PerTensor | None:
    return node.type.quantization if isinstance(node.type.quantization, PerTensor) else None


def _quantized_inputs(node: Node, count: int, like: Node) -> list[Node] | None:
    sources = [source.source for source in node.inputs[:count] if is_widening(source)]
    alike = len(sources) == count and all(source.type.datatype is like.type.datatype for source in sources)
    return sources if alike and node.type == FLOAT and _parameters(like) else None


def _scale(node: Node) -> float:
    parameters = _parameters(node)
    assert parameters is not None
    return parameters.scale


def _as_signed(type: Type) -> Type:
    assert isinstance(type.quantization, PerTensor)
    shift = 128 * (type.datatype is Datatype.QUINT8)
    return Type(Datatype.QINT8, PerTensor(type.quantization.scale, type.quantization.zero_point - shift))


def _requantized(node: Node, type: Type) -> Node:
    return node if node.type == type else nodes.convert(nodes.convert(node, FLOAT), type)


@rule(Op.Convert)
def quantize_layer(node: Node, readers: Readers) -> Node | None:
    layer = node.source
    if layer.op not in WEIGHTED or layer.type != FLOAT or not _parameters(node) or not is_widening(layer.source):
        return None
    source, scales = layer.source.source, channel_scales(layer)
    if not _parameters(source) or scales is None or not readers.all(layer, lambda reader: reader.op is Op.Convert):
        return None
    steps, bias = scales.double() * _scale(source), bias_of(layer)
    ratios = steps / _scale(node)
    if ratios.max() >= 255 or ratios.min() < 2**-31 or steps.min() < 2**-126:
        return None
    if bias is not None and not (bias / steps).abs().max() < 2**30:
        return None
    # A bias is stored in whole steps. Where the input is a mask or bytes, those can be coarser than the result's.
    if bias is not None and (bias - (bias / steps).round() * steps).abs().max() > _scale(node) / 2:
        return None
    # Per-channel filters have kernels for signed activations only.
    signed = layer.reading(_requantized(source, _as_signed(source.type)), type=_as_signed(node.type))
    return _requantized(signed, node.type)


@rule(Op.Convert)
def quantize_arithmetic(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op not in (Op.Add, Op.Subtract, Op.Multiply) or not (sources := _quantized_inputs(inner, 2, node)):
        return None
    first, second = (_scale(source) / _scale(node) for source in sources)
    if inner.op is Op.Multiply:
        in_range = 2**-15 <= first * _scale(sources[1]) < 2**7
    else:
        in_range = min(first, second) >= 2**-9 and max(first, second) < 2**7
    return inner.but(inputs=tuple(sources), type=node.type) if in_range and readers.single(inner) else None


@rule(Op.Convert)
def quantize_silu(node: Node, readers: Readers) -> Node | None:
    """With its sigmoid in 8 bits, XNNPACK makes one table of both nodes. It does not when they share a float."""
    product = node.source
    if product.op is not Op.Multiply or product.type != FLOAT or not _parameters(node) or not readers.single(product):
        return None
    x, gate = product.inputs[::-1] if product.source.op is Op.Sigmoid else product.inputs
    if gate.op is not Op.Sigmoid or gate.source is not x or not (sources := _quantized_inputs(gate, 1, node)):
        return None
    # Rounding the sigmoid must cost less than a step of the result, even at the worst input.
    step = _scale(sources[0])
    if min(step, _SIGMOID_SATURATION / 255) / 2 > _scale(node) or not 2**-6 <= step / _scale(node) <= 2**6:
        return None
    unit = Type(node.type.datatype, PerTensor(1 / 255, -128 * (node.type.datatype is Datatype.QINT8)))
    return product.but(inputs=(sources[0], gate.reading(sources[0], type=unit)), type=node.type)


@rule(Op.Convert)
def clamp_after_quantizing(node: Node, readers: Readers) -> Node | None:
    """Rounding keeps order, so the clamp can follow it. Often the type's own range already does its work."""
    inner, parameters = node.source, _parameters(node)
    if inner.op is not Op.Clamp or inner.bounds is None or parameters is None or not readers.single(inner):
        return None
    lowest = -128 * (node.type.datatype is Datatype.QINT8)
    low, high = (bound / parameters.scale + parameters.zero_point - lowest for bound in inner.bounds)
    quantized = node.reading(inner.source)
    return quantized if low < 0.5 and high > 254.5 else inner.reading(quantized, type=node.type)


@rule(Op.Convert)
def quantize_single_input(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    has_kernel = inner.op in UNARY or inner.op in (Op.GlobalAvgPooling2d, Op.StaticResizeBilinear2D, Op.AvgPooling2d)
    if not has_kernel or inner.op is Op.Clamp or not (sources := _quantized_inputs(inner, 1, node)):
        return None
    (source,) = sources
    if not readers.single(inner) or not 2**-7 <= _scale(source) / _scale(node) <= 2**7:
        return None
    if inner.op is Op.AvgPooling2d:
        convolution = averaging_convolution(inner, quantized=True)
        return convolution and node.reading(convolution)
    if inner.op is Op.StaticResizeBilinear2D and source.type != node.type:
        return _requantized(inner.reading(source, type=source.type), node.type)
    if inner.op is Op.LeakyReLU and not 2**-7 <= inner.params.negative_slope * _scale(source) / _scale(node) <= 2**6:
        return None
    return inner.reading(source, type=node.type)


@rule(*MOVEMENT)
def quantize_dynamically_later(node: Node, readers: Readers) -> Node | None:
    if not all(source.op is Virtual.DYNAMIC_QUANTIZE for source in node.inputs):
        return None
    return nodes.unary(Virtual.DYNAMIC_QUANTIZE, node.but(inputs=tuple(source.source for source in node.inputs)))


@rule(Op.FullyConnected, Op.Conv2d, Op.ConvTranspose2d)
def quantize_layer_dynamically(node: Node, readers: Readers) -> Node | None:
    filter = filter_of(node)
    if node.source.op is not Virtual.DYNAMIC_QUANTIZE or filter.scales is None:
        return None
    is_linear = node.op is Op.FullyConnected
    if channel_scales(node) is None:
        group = filter.values.shape[1] // filter.scales.shape[1]
        if not (is_linear and fits_int4(filter) and group % BLOCK_MULTIPLE == 0):
            return None
    return node.reading(nodes.convert(node.source.source, Type(Datatype.QDINT8, PerToken(1 if is_linear else 3))))
