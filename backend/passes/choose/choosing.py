"""Replaces each heavy convolution and linear with the cheapest of its candidates."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from xnnlower.backend.cpus import Thrift
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, MOVEMENT, Type, Virtual
from xnnlower.backend.ir.layers import OUTPUT_TILE, behind, channel_scales, filter_of, is_widening
from xnnlower.backend.ir.sizes import example, example_shape
from xnnlower.backend.passes.choose.candidates import BROKEN_BY_ALL, CANDIDATES, Arithmetic, slides_on_dynamic_axes
from xnnlower.backend.passes.choose.stems import planes_of
from xnnlower.serialization.graph import Op

# Candidate -> milliseconds, or any other unit of cost. Candidates that were numerically unsound are left out.
Timings = dict[str, float]
_FEWEST_FLOPS = 500_000
_FREE_BYTES = 200_000  # However small the file, nobody minds this much more.


class Measurer(Protocol):
    """Ranks a layer's candidates: by a model, on this CPU, or on a device."""

    thrift: Thrift
    is_cached: bool  # Then it must also see the candidates that this file has no room for.

    def timings(self, kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        """`kind` is equal for layers of equal cost. `build` gives each candidate, from one input node to its result."""


def with_cheapest_layers(outputs: Sequence[Node], measurer: Measurer, finish: Callable[[Node], Node]) -> list[Node]:
    """`finish` does to a candidate what the later stages will."""
    order = in_order(outputs)
    stored = {node.source: node.type for node in order if node.op is Op.Convert and node.type.quantization}
    layers = [_Layer(node, stored.get(node, node.precision)) for node in order if _has_candidates(node)]
    weights = sum(node.params.values.nbytes for node in order if node.op is Virtual.CONSTANT)
    budget = max(measurer.thrift.most_growth * weights, _FREE_BYTES)
    room = math.inf if measurer.is_cached else budget
    timings: dict[str, Timings] = {}
    for layer in layers:
        if layer.kind not in timings:
            timings[layer.kind] = measurer.timings(layer.kind, functools.partial(layer.candidates, finish, room))
    choices = _choose({layer.node: timings[layer.kind] for layer in layers}, measurer.thrift, budget)

    def change(node: Node, original: Node) -> Node:
        if original not in choices:
            return node
        return (choices[original] in CANDIDATES and _built(choices[original], node)) or node.but(lowering="direct")

    return substitute(outputs, change)


def is_wrongly_chosen(node: Node) -> bool:
    if node.lowering in CANDIDATES:
        return bool(CANDIDATES[node.lowering].breaks & node.needs)
    return not node.lowering and _has_candidates(node)


def _has_candidates(node: Node) -> bool:
    if node.op is Op.Conv2d:
        has_some = node.params.groups == 1
    else:
        has_some = node.op is Op.FullyConnected and example(node.shape[-1]) % OUTPUT_TILE != 0
    if has_some and filter_of(node).scales is not None:
        has_some = channel_scales(node) is not None and _is_quantized(_origin(node))
    if (
        node.needs & BROKEN_BY_ALL
        or not has_some
        or not any(candidate.suits(node) for candidate in CANDIDATES.values())
    ):
        return False
    return 2 * node.count * math.prod(example_shape(node.inputs[1].shape[1:])) >= _FEWEST_FLOPS


def _origin(layer: Node) -> Node:
    """What computes the layer's input. Conversions will move past whatever only rearranges it."""
    return behind(layer.source, {*MOVEMENT, Op.MaxPooling2d})


def _is_quantized(node: Node) -> bool:
    return node.op is Virtual.DYNAMIC_QUANTIZE or (is_widening(node) and node.source.type.quantization is not None)


def _built(name: str, layer: Node) -> Node | None:
    result = CANDIDATES[name].build(layer)
    for fresh in in_order([result] if result else [], set(layer.inputs)):
        fresh.origins, fresh.precision, fresh.needs, fresh.lowering = layer.origins, layer.precision, layer.needs, name
    return result


@dataclasses.dataclass(frozen=True)
class _Layer:
    node: Node
    result_type: Type  # Once the convert stage has run.

    @property
    def source_type(self) -> Type:
        origin = _origin(self.node)
        return origin.source.type if is_widening(origin) and _is_quantized(origin) else self.node.precision

    @property
    def kind(self) -> str:
        node, filter = self.node, filter_of(self.node)
        shapes = [list(example_shape(operand.shape)) for operand in node.inputs[:2]]
        window = dataclasses.astuple(node.params) if node.params else ()
        marks = {
            "clamped": node.bounds,
            "shared": filter.shared,
            "varying": slides_on_dynamic_axes(node),
            "dynamic": _origin(node).op is Virtual.DYNAMIC_QUANTIZE,
            f"{self.source_type.datatype.name} {self.result_type.datatype.name}": Arithmetic.of(node)
            is not Arithmetic.FLOAT,
        }
        return " ".join([f"{node.op.name} {shapes} {list(window)}", *(mark for mark, holds in marks.items() if holds)])

    def candidates(self, finish: Callable[[Node], Node], room: float) -> dict[str, Node]:
        node = self.node
        planes = planes_of(node.source)
        shape = example_shape((planes or node.source).shape)
        source = nodes.convert(Node(Virtual.INPUT, (), shape, 0, type=self.source_type), FLOAT)
        if _origin(node).op is Virtual.DYNAMIC_QUANTIZE:
            source = nodes.unary(Virtual.DYNAMIC_QUANTIZE, source)
        if planes:
            source = nodes.transpose(source, node.source.params.perm)
        alone = node.reading(source, shape=example_shape(node.shape))
        names = [name for name, each in CANDIDATES.items() if each.suits(node) and each.extra_bytes(node) <= room]
        built = {"direct": alone} | {name: _built(name, alone) for name in names}
        return {name: finish(nodes.convert(result, self.result_type)) for name, result in built.items() if result}


def _choose(timings: dict[Node, Timings], thrift: Thrift, budget: float) -> dict[Node, str]:
    """The best candidate that keeps each filter's size, then larger ones by the time that they save per byte."""
    choices, upgrades = {}, []
    for layer, measured in timings.items():
        borne = [name for name, each in CANDIDATES.items() if each.suits(layer) and not each.breaks & layer.needs]
        extra = {"direct": 0.0} | {name: CANDIDATES[name].extra_bytes(layer) for name in borne if name in measured}
        cost = {name: measured[name] + size * thrift.cost_per_byte for name, size in extra.items()}
        best = min((name for name in extra if not extra[name]), key=cost.__getitem__)
        best = choices[layer] = best if cost[best] <= thrift.margin * cost["direct"] else "direct"
        for name, size in extra.items():
            if size and cost[name] <= thrift.margin * cost[best]:
                upgrades.append(((cost[best] - cost[name]) / size, layer, name, cost, extra))
    for _, layer, name, cost, extra in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
        current = choices[layer]
        if cost[name] < cost[current] and extra[name] - extra[current] <= budget:
            budget -= extra[name] - extra[current]
            choices[layer] = name
    return choices
