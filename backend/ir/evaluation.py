"""Computes nodes whose inputs are all constant, with torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from xnnlower.backend.ir.graph import Node, Virtual, in_order
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.ir.weights import Weights, one_per_block, spread
from xnnlower.serialization.graph import CONCATENATIONS, Datatype, Op

_ARITHMETIC: dict[Op | Virtual, Callable[..., torch.Tensor]] = {
    Op.Add: torch.add,
    Op.Subtract: torch.sub,
    Op.Multiply: torch.mul,
    Op.Div: torch.div,
    Op.Minimum: torch.minimum,
    Op.Maximum: torch.maximum,
    Op.Abs: torch.abs,
    Op.Negate: torch.neg,
    Op.Ceiling: torch.ceil,
    Op.Floor: torch.floor,
    Op.Square: torch.square,
    Op.SquareRoot: torch.sqrt,
    Op.Exp: torch.exp,
    Op.Log: torch.log,
    Op.Sin: torch.sin,
    Op.Cos: torch.cos,
    Op.Tanh: torch.tanh,
    Op.Sigmoid: torch.sigmoid,
    Op.Clamp: torch.clone,
}
_FLOAT_TYPES = {Datatype.FP32: torch.float32, Datatype.FP16: torch.float16, Datatype.BF16: torch.bfloat16}


def evaluate(node: Node) -> Weights:
    results: dict[Node, Weights] = {}
    for step in in_order([node]):
        results[step] = _step(step, [results[source] for source in step.inputs])
    return results[node]


def _step(node: Node, operands: Sequence[Weights]) -> Weights:
    if not operands:
        return node.params if node.op is Virtual.CONSTANT else node.params()
    first, params = operands[0], node.params
    tag = next((operand.external_tag for operand in operands if operand.external_tag), None)
    match node.op:
        case Op.StaticReshape:
            return first.moved(lambda values: values.reshape(example_shape(node.shape)))
        case Op.StaticTranspose:
            scales = None if first.scales is None else first.scales.permute(params.perm)
            return dataclasses.replace(first, values=first.values.permute(params.perm), scales=scales)
        case Op.StaticSlice:
            ends = zip(params.offsets, example_shape(node.shape), strict=True)
            window = tuple(slice(offset, offset + size) for offset, size in ends)
            return first.moved(lambda values: values[window])
        case Virtual.GATHER:
            indices = operands[1].values.long().flatten() % first.values.shape[params]
            return first.moved(lambda values: values.index_select(params, indices))
        case Virtual.DEQUANTIZE:
            return _quantized(first.values, operands[1].real(), operands[2].real(), tag)
        case Op.Convert if first.scales is not None:
            return first
        case Op.Convert:
            dtype = _FLOAT_TYPES[node.type.datatype]
            return first if dtype == torch.float32 else Weights(first.values.to(dtype), None, tag)
        case op if op in CONCATENATIONS:
            return _concatenated(operands, params.axis, tag)
    values = _computed(node, [operand.real() for operand in operands])
    return Weights(values.clamp(*node.bounds) if node.bounds else values, None, tag)


def _computed(node: Node, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    if node.op is Op.StaticConstantPad:
        pairs = zip(node.params.pre_paddings, node.params.post_paddings, strict=True)
        amounts = [amount for pair in reversed(list(pairs)) for amount in pair]
        return functional.pad(operands[0], amounts, value=node.params.padding_value)
    if node.op is Op.GlobalAvgPooling2d:
        return operands[0].mean((-3, -2)).reshape(example_shape(node.shape))
    return _ARITHMETIC[node.op](*operands)


def _concatenated(operands: Sequence[Weights], axis: int, tag: str | None) -> Weights:
    scales = [spread(part.scales, part.values.shape) for part in operands if part.scales is not None]
    if len(scales) == len(operands):
        return Weights(torch.cat([part.values for part in operands], axis), one_per_block(torch.cat(scales, axis)), tag)
    return Weights(torch.cat([part.real() if scales else part.values for part in operands], axis), None, tag)


def _quantized(values: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, tag: str | None) -> Weights:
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
