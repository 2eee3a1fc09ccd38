"""The kinds of node that can be computed at export when their inputs are constant, and how torch computes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.ir.weights import Weights, one_per_block, spread
from xnnlower.serialization.graph import CONCATENATIONS, Datatype, Op

if TYPE_CHECKING:
    from xnnlower.backend.ir.graph import Node

_ARITHMETIC: dict[Op | Virtual, Callable[..., torch.Tensor]] = {
    Op.Add: torch.add,
    Op.Subtract: torch.sub,
    Op.Multiply: torch.mul,
    Op.Div: torch.div,
    Op.Minimum: torch.minimum,
    Op.Maximum: torch.maximum,
    Op.PReLU: lambda x, slope: torch.where(x < 0, x * slope, x),
    Op.Abs: torch.abs,
    Op.Negate: torch.neg,
    Op.Ceiling: torch.ceil,
    Op.Floor: torch.floor,
    Op.Square: torch.square,
    Op.SquareRoot: torch.sqrt,
    Op.ReciprocalSquareRoot: torch.rsqrt,
    Op.Exp: torch.exp,
    Op.Log: torch.log,
    Op.Sin: torch.sin,
    Op.Cos: torch.cos,
    Op.Tanh: torch.tanh,
    Op.Sigmoid: torch.sigmoid,
    Op.Clamp: torch.clone,
}
_FLOAT_TYPES = {Datatype.FP32: torch.float32, Datatype.FP16: torch.float16, Datatype.BF16: torch.bfloat16}


def _tag(*operands: Weights) -> str | None:
    return next((operand.external_tag for operand in operands if operand.external_tag), None)


def _arithmetic(node: Node, *operands: Weights) -> Weights:
    values = _ARITHMETIC[node.op](*(operand.real() for operand in operands))
    return Weights(values.clamp(*node.bounds) if node.bounds else values, None, _tag(*operands))


def _transposed(node: Node, x: Weights) -> Weights:
    scales = None if x.scales is None else x.scales.permute(node.params.perm)
    return dataclasses.replace(x, values=x.values.permute(node.params.perm), scales=scales)


def _sliced(node: Node, x: Weights) -> Weights:
    ends = zip(node.params.offsets, example_shape(node.shape), strict=True)
    window = tuple(slice(offset, offset + size) for offset, size in ends)
    return x.moved(lambda values: values[window])


def _gathered(node: Node, x: Weights, index: Weights) -> Weights:
    indices = index.values.long().flatten() % x.values.shape[node.params]
    return x.moved(lambda values: values.index_select(node.params, indices))


def _converted(node: Node, x: Weights) -> Weights:
    dtype = _FLOAT_TYPES[node.type.datatype]
    return x if x.scales is not None or dtype == torch.float32 else Weights(x.values.to(dtype), None, x.external_tag)


def _padded(node: Node, x: Weights) -> Weights:
    pairs = zip(node.params.pre_paddings, node.params.post_paddings, strict=True)
    amounts = [amount for pair in reversed(list(pairs)) for amount in pair]
    return Weights(functional.pad(x.real(), amounts, value=node.params.padding_value), None, x.external_tag)


def _averaged(node: Node, x: Weights) -> Weights:
    return Weights(x.real().mean((-3, -2)).reshape(example_shape(node.shape)), None, x.external_tag)


def _concatenated(node: Node, *operands: Weights) -> Weights:
    axis, tag = node.params.axis, _tag(*operands)
    scales = [spread(part.scales, part.values.shape) for part in operands if part.scales is not None]
    if len(scales) == len(operands):
        return Weights(torch.cat([part.values for part in operands], axis), one_per_block(torch.cat(scales, axis)), tag)
    return Weights(torch.cat([part.real() if scales else part.values for part in operands], axis), None, tag)


def _quantized(node: Node, *parts: Weights) -> Weights:
    values, scales, zero_points, tag = parts[0].values, parts[1].real(), parts[2].real(), _tag(*parts)
    if zero_points.any() or values.dtype != torch.int8:
        values = values.float() - spread(zero_points, values.shape)
        if values.min() < -128 or values.max() > 127 or not torch.equal(values, values.round()):
            # XNNPACK's filters have no zero point.
            return Weights(values * spread(scales, values.shape), None, tag)
        values = values.to(torch.int8)
    # XNNPACK wants positive, normal scales. A block with a scale of zero is all zeros under any scale.
    vanishing = scales.abs() < 2**-126
    if vanishing.any() or (scales < 0).any():
        signs = spread(scales.sign() * ~vanishing, values.shape)
        flipped = values * signs
        if flipped.max() > 127:
            return Weights(values * spread(scales, values.shape), None, tag)
        values, scales = flipped.to(torch.int8), scales.abs().masked_fill(vanishing, scales.abs().max().item() or 1.0)
    return Weights(values, scales, tag)


FOLDS: dict[Op | Virtual, Callable[..., Weights]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(CONCATENATIONS, _concatenated),
    Virtual.CONSTANT: lambda node: node.params,
    Virtual.UNREAD: lambda node: node.params(),
    Virtual.GATHER: _gathered,
    Virtual.DEQUANTIZE: _quantized,
    Op.StaticReshape: lambda node, x: x.moved(lambda values: values.reshape(example_shape(node.shape))),
    Op.StaticTranspose: _transposed,
    Op.StaticSlice: _sliced,
    Op.StaticConstantPad: _padded,
    Op.Convert: _converted,
    Virtual.SETTLE: lambda node, x: Weights(x.real().nan_to_num(node.params), None, x.external_tag),
    Op.GlobalAvgPooling2d: _averaged,
}
