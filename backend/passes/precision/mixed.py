"""Chooses the nodes of a float32 model that run in float16, for `precision="fp16"`.

Layers do, and so does the arithmetic between them. What comes before the first layer or after the last does not: that
is where pixels, positions and boxes are, which need more than three digits.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import torch

from xnnlower.backend.cpus import Feature
from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.layers import behind, filter_of, scalar_of
from xnnlower.backend.ir.sizes import largest
from xnnlower.backend.passes.precision.centering import is_in_norm
from xnnlower.backend.passes.precision.half import LONGEST_SUM, products_per_output
from xnnlower.backend.passes.precision.narrowing import CARRIERS
from xnnlower.backend.reading.calls import tensors_of
from xnnlower.backend.target import Target
from xnnlower.serialization.graph import WEIGHTED, Op

_HALF = torch.finfo(torch.float16)
# Their result is no larger than their operand, so they can just as well read it in float16.
_ACTIVATIONS = {Op.Clamp, Op.Sigmoid, Op.Tanh, Op.Hardswish, Op.LeakyReLU, Op.ELU, Op.Gelu, Op.Abs, Op.Negate}
_ARITHMETIC = {Op.Add, Op.Subtract, Op.Multiply, Op.Minimum, Op.Maximum, Op.PReLU}
_AVERAGES = {Op.GlobalAvgPooling2d, Op.StaticResizeBilinear2D, Op.Softmax}
_TOO_FINE = Need.EXACT | Need.ABSOLUTE  # For arithmetic. A layer meets these about as well in float16.
# A larger constant is a mask or a coordinate. Beside it, float16 has steps of 1/16 or more.
_LARGEST_CONSTANT = 64
_STEM_SHARE, _NARROW = 0.1, 32
_HEAD_SHARE = 0.02


def in_mixed_precision(outputs: Sequence[Node], target: Target) -> list[Node]:
    """Filters become float16. The chosen nodes are only labelled, since their lowerings are still to be chosen."""
    order = in_order(outputs)
    layers = {node for node in order if node.op in WEIGHTED and _may_halve(node)}
    chosen = set()
    if target.computes_in_half and (target.cpu == "any" or target.has(Feature.FLOAT16)):
        # On x86, the float16 GELU takes one element at a time.
        slow = {node for node in order if node.op is Op.Gelu and not target.has(Feature.NEON)}
        chosen = _chosen(order, set(outputs), layers - _stem(order), slow) - _heads(order)

    @functools.cache
    def halved(filter: Node) -> Node:
        return nodes.constant(dataclasses.replace(filter.params, values=filter.params.values.half()))

    def change(node: Node, original: Node) -> Node:
        if original in layers:
            node = node.but(inputs=(node.source, halved(original.inputs[1]), *node.inputs[2:]))
        return node.but(precision=HALF) if original in chosen else node

    return substitute(outputs, change)


def is_too_coarse(node: Node) -> bool:
    """Whether it is labelled float16, though the model computes it in float32 and a reader would magnify that."""
    is_half = node.precision == HALF and node.origins
    return bool(is_half and Need.RELATIVE in node.needs and tensors_of(node.origins[0])[0].dtype == torch.float32)


def _is_kept(node: Node) -> bool:
    return node.type != FLOAT or node.is_constant or node.keeps_float32 or Need.RELATIVE in node.needs


def _may_halve(layer: Node) -> bool:
    filter = filter_of(layer)
    if _is_kept(layer) or filter.scales is not None:
        return False
    sizes = filter.values.abs()
    # Arm takes denormals for zero.
    return bool(sizes.max() <= _HALF.max and sizes[sizes < _HALF.tiny].sum() <= sizes.sum() / 1000)


def _stem(order: Sequence[Node]) -> set[Node]:
    """The first few narrow layers of a CNN, which cost little, if the later ones magnify their errors.

    Depthwise layers and ReLUs together do. With dense layers or smooth activations, little is gained.
    """
    layers = [node for node in order if node.op in WEIGHTED]
    is_rectified = 2 * sum(layer.bounds is not None for layer in layers) > len(layers)
    if not (is_rectified and any(layer.op is Op.DepthwiseConv2d for layer in layers)):
        return set()
    room, stem = _STEM_SHARE * _products(layers), set()
    for layer in layers:
        room -= _products([layer])
        if room < 0 or products_per_output(layer) > _NARROW:
            break
        stem.add(layer)
    return stem


def _heads(order: Sequence[Node]) -> set[Node]:
    """The last layers, if they cost little. No norm keeps their sums in range, and Arm drops those under 6e-5."""
    layers = {node for node in order if node.op in WEIGHTED}
    heads = layers.difference(in_order(layer.source for layer in layers))
    return heads if _products(heads) <= _HEAD_SHARE * _products(layers) else set()


def _products(layers: Iterable[Node]) -> int:
    return sum(layer.count * products_per_output(layer) for layer in layers)


def _chosen(order: Sequence[Node], outputs: set[Node], layers: set[Node], barred: set[Node]) -> set[Node]:
    readers: dict[Node, list[Node]] = {node: [] for node in order}
    for node in order:
        for source in node.inputs:
            readers[source].append(node)
    allowed = _between_layers(order, readers, layers) - barred
    chosen = set(layers)
    for node in order:
        if node in allowed and all(x in chosen or _always_fits(x, node) for x in node.inputs) and node.inputs:
            # A residual stream that a norm reads is widened anyway, so its sums may as well keep their digits.
            is_stream = node.op is Op.Add and any(map(_is_norm, readers[node]))
            chosen.update([] if is_stream else [node])
    for node in reversed(order):
        is_gate = node.op is Op.Multiply and any(x.op is Op.Sigmoid and x.source in node.inputs for x in node.inputs)
        passes_on = is_gate or node.op in _ACTIVATIONS or node.op in CARRIERS
        if node in allowed and passes_on and node not in outputs and all(x in chosen for x in readers[node]):
            chosen.add(node)
    return chosen


def _always_fits(operand: Node, reader: Node) -> bool:
    """Constants that suit, a softmax's shares, and the 0 or -inf that a mask of bools becomes."""
    if reader.op is Op.Add:
        operand = behind(operand, (Op.StaticReshape, Op.StaticTranspose, Op.StaticSlice))
        if operand.op is Op.PReLU and scalar_of(operand.inputs[1]) == math.inf:
            return True
    return operand.is_constant or (reader.op is Op.BatchMatrixMultiply and operand.op is Op.Softmax)


def _between_layers(order: Sequence[Node], readers: dict[Node, list[Node]], layers: set[Node]) -> set[Node]:
    """The nodes that lead to a layer, and that could run in float16."""
    leading = set(layers)
    for node in reversed(order):
        if any(reader in leading for reader in readers[node]):
            leading.add(node)
    return {
        node for node in leading if not (_is_kept(node) or node.needs & _TOO_FINE or _is_norm(node)) and _suits(node)
    }


def _is_norm(node: Node) -> bool:
    return node.op is Op.Square or is_in_norm(node)


def _suits(node: Node) -> bool:
    if node.op is Op.BatchMatrixMultiply:
        return largest(node.source.shape[-1]) <= LONGEST_SUM and not any(x.is_constant for x in node.inputs)
    if node.op is Op.Softmax:
        return largest(node.shape[-1]) <= LONGEST_SUM
    constants = [x.params.real() for x in node.inputs if x.op is Virtual.CONSTANT and node.op not in WEIGHTED]
    if node.op is Op.Add:
        constants = [values.masked_fill(values.isneginf(), 0) for values in constants]
    if any(not values.abs().max() <= _LARGEST_CONSTANT for values in constants):
        return False
    return node.op in {*CARRIERS, *_ACTIVATIONS, *_ARITHMETIC, *_AVERAGES}
