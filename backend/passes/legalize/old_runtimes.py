"""Composes what older releases of ExecuTorch lack, and steers around what they get wrong."""

import functools
import math

import numpy as np

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.layers import filter_of, with_filter
from xnnlower.backend.ir.nodes import with_scalar
from xnnlower.backend.ir.sizes import smallest
from xnnlower.backend.ir.weights import Weights
from xnnlower.backend.passes.rewriter import Readers, Rule, rule
from xnnlower.backend.target import Target
from xnnlower.serialization.graph import CONVOLUTIONS, Bounds, Datatype, Op
from xnnlower.serialization.requirements import ARITHMETIC

# A whole turn in parts of 6 bits, whose products with a count of turns are exact up to angles of a million.
_TURN = (6.25, 17 / 2**9, -21 / 2**20)
_REDUCED = 3.3  # Pi, and room for a count of turns that is rounded the wrong way.


def rules_for(target: Target) -> list[Rule]:
    rules = [lengthen_narrow_deconvolution]
    if not target.computes_in_half:
        rules.append(compute_in_float)
    if not target.has_runtime("1.5"):
        rules.append(widen_half_filter_of_convolution)
    if not target.has_runtime("1.1"):
        rules.append(compose_wave)
    return rules


@rule(Op.ConvTranspose2d)
def lengthen_narrow_deconvolution(node: Node, readers: Readers) -> Node | None:
    """Up to 1.2, one writes out of bounds if its padding leaves a result that is two or more short of a stride."""
    window, source = node.params, node.source
    rows = window.extent_height + window.adjustment_height - window.padding_top - window.padding_bottom
    columns = window.extent_width + window.adjustment_width - window.padding_left - window.padding_right
    for axis, stride, of_one_pixel in ((1, window.stride_height, rows), (2, window.stride_width, columns)):
        if window.has_padding and of_one_pixel + stride * (_shortest(source, axis) - 1) < stride - 1:
            # A pixel of zeros ahead of the input adds a stride ahead of the result. Quantizing at run time comes last.
            is_dynamic = source.type.datatype is Datatype.QDINT8
            padded = nodes.pad_axis(source.source if is_dynamic else source, axis, 1, 0)
            longer = nodes.make(Op.ConvTranspose2d, nodes.convert(padded, source.type), *node.inputs[1:], params=window)
            return nodes.narrow(longer.but(bounds=node.bounds, type=node.type), axis, stride, node.shape[axis])
    return None


def _shortest(node: Node, axis: int) -> int:
    if node.op is Op.StaticConstantPad:
        return _shortest(node.source, axis) + node.params.pre_paddings[axis] + node.params.post_paddings[axis]
    return _shortest(node.source, axis) if node.op is Op.Convert else smallest(node.shape[axis])


@rule(*CONVOLUTIONS)
def widen_half_filter_of_convolution(node: Node, readers: Readers) -> Node | None:
    """Up to 1.4.1, a float16 convolution refuses a float16 filter, and a float32 one then misreads its bias.

    Linears have neither fault. A widened filter takes more room in the file only, since it is packed as float16.
    """
    filter, window = filter_of(node), node.params
    if not filter.is_half:
        return None
    is_pointwise = window.taps * window.groups * window.stride_height * window.stride_width == 1
    if node.op is Op.Conv2d and is_pointwise and not window.has_padding and not node.flags:
        matrix = nodes.constant(filter.moved(lambda values: values.flatten(1)), node.inputs[1].type)
        return node.but(op=Op.FullyConnected, inputs=(node.source, matrix, *node.inputs[2:]), params=None)
    return with_filter(node, Weights(filter.real(), None, filter.external_tag, filter.shared))


@rule(*ARITHMETIC)
def compute_in_float(node: Node, readers: Readers) -> Node | None:
    """Up to 1.4.1, a CPU without float16 arithmetic loads no node that needs it."""
    if node.type != HALF:
        return None

    def widened(source: Node) -> Node:
        if source.op is Virtual.CONSTANT:
            return source.but(type=FLOAT)
        return nodes.convert(source, FLOAT) if source.type == HALF else source

    return nodes.convert(node.but(inputs=tuple(map(widened, node.inputs)), type=FLOAT), HALF)


@rule(Op.Sin, Op.Cos)
def compose_wave(node: Node, readers: Readers) -> Node:
    """1.0 has neither. The angle loses its whole turns, and a polynomial does the rest."""
    angle = nodes.convert(node.source, FLOAT)
    turns = nodes.unary(Op.Floor, with_scalar(Op.Add, with_scalar(Op.Multiply, angle, 1 / math.tau), 0.5))
    for part in (*_TURN, math.tau - sum(_TURN)):
        angle = nodes.binary(Op.Subtract, angle, with_scalar(Op.Multiply, turns, part))
    angle = nodes.unary(Op.Clamp, angle, bounds=Bounds(-_REDUCED, _REDUCED))
    square = nodes.unary(Op.Square, angle)
    *lower, highest = _coefficients(node.op)
    result = with_scalar(Op.Multiply, square, highest)
    for coefficient in reversed(lower):
        result = nodes.binary(Op.Multiply, with_scalar(Op.Add, result, coefficient), square)
    result = with_scalar(Op.Add, result, 1.0)
    result = nodes.binary(Op.Multiply, result, angle) if node.op is Op.Sin else result
    return nodes.convert(result, node.type)


@functools.cache
def _coefficients(op: Op) -> list[float]:
    """Of x^2, x^4 and so on, in cos(x) or sin(x) / x. The constant term stays exactly 1."""
    x = _REDUCED * np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False))
    wanted = np.sin(x) / x if op is Op.Sin else np.cos(x)
    return np.polynomial.polynomial.polyfit(x * x, wanted - 1, range(1, 8))[1:].tolist()
