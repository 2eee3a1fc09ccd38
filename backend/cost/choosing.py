"""Replaces each heavy convolution and linear with the fastest of its equivalent lowerings."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from xnnlower.backend.cost import unrolling, winograd
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.layers import OUTPUT_TILE, filter_of, with_padded_outputs
from xnnlower.backend.ir.sizes import count_varying, example, example_shape
from xnnlower.serialization.graph import Op

# Candidate -> milliseconds. Candidates that were numerically unsound are left out.
Timings = dict[str, float]
# Takes a text that is equal for layers of equal cost, and a function that builds the layer's candidates.
Measurer = Callable[[str, Callable[[], dict[str, Node]]], Timings]


@dataclasses.dataclass(frozen=True)
class Candidate:
    op: Op
    build: Callable[[Node], Node | None]
    growth_per_axis: float = 1  # Of a convolution's filter, for each axis along which it has more than one tap.

    def extra_bytes(self, layer: Node) -> float:
        axes = sum(size != 1 for size in layer.inputs[1].shape[1:-1])
        return 4 * layer.inputs[1].count * (self.growth_per_axis**axes - 1)


def _with_padded_products(build: Callable[[Node], Node | None], layer: Node) -> Node | None:
    if layer.params.group_output_channels % OUTPUT_TILE == 0 or (result := build(layer)) is None:
        return None

    def padded(node: Node) -> Node:
        return (node.op is Op.FullyConnected and with_padded_outputs(node)) or node

    return substitute([result], padded, set(layer.inputs))[0]


# The cache knows candidates by these names. The layer as it is goes by "direct".
CANDIDATES = {
    "padded outputs": Candidate(Op.FullyConnected, with_padded_outputs),
    "one product": Candidate(Op.Conv2d, unrolling.as_one_product),
    "one padded product": Candidate(Op.Conv2d, functools.partial(_with_padded_products, unrolling.as_one_product)),
    "product per row": Candidate(Op.Conv2d, unrolling.as_product_per_row),
    "product per tap": Candidate(Op.Conv2d, unrolling.as_product_per_tap),
    "product per phase": Candidate(Op.Conv2d, unrolling.as_product_per_phase),
    "winograd 2": Candidate(Op.Conv2d, functools.partial(winograd.winograd, winograd.TWO), 4 / 3),
    "winograd 4": Candidate(Op.Conv2d, functools.partial(winograd.winograd, winograd.FOUR), 2),
    "batched winograd 2": Candidate(Op.Conv2d, functools.partial(winograd.batched_winograd, winograd.TWO), 4 / 3),
    "batched winograd 4": Candidate(Op.Conv2d, functools.partial(winograd.batched_winograd, winograd.FOUR), 2),
}
_FEWEST_FLOPS = 500_000
# A candidate must take at most this share of the time of the one that it replaces.
_CLEARLY_AHEAD = 0.93
# Transformed filters may add this much to a delegate's weights.
_MOST_GROWTH = 1.0
# Timed alone, a layer finds its filter in the last cache level. In a model it comes from memory.
_BYTES_PER_MILLISECOND = 2e7


def with_fastest_layers(outputs: Sequence[Node], measurer: Measurer) -> list[Node]:
    order = in_order(outputs)
    kinds = collections.defaultdict(list)
    for node in filter(_is_tunable, order):
        kinds[_kind(node)].append(node)
    timings = {kind: measurer(kind, functools.partial(_alternatives, layers[0])) for kind, layers in kinds.items()}
    budget = _MOST_GROWTH * sum(node.params.values.nbytes for node in order if node.op is Virtual.CONSTANT)
    choices = _choose({layer: timings[kind] for kind, layers in kinds.items() for layer in layers}, budget)
    names = {(_kind(layer), filter_of(layer)): name for layer, name in choices.items()}

    def chosen(node: Node) -> Node:
        name = _is_tunable(node) and names.get((_kind(node), filter_of(node)))
        if not name or (result := CANDIDATES[name].build(node)) is None:
            return node
        for fresh in in_order([result], set(node.inputs)):
            fresh.origins = node.origins
        return result

    return substitute(outputs, chosen)


def _is_tunable(node: Node) -> bool:
    if node.op is Op.Conv2d:
        has_candidates = node.params.groups == 1 and not count_varying(node.source.shape[1:])
    else:
        has_candidates = node.op is Op.FullyConnected and example(node.shape[-1]) % OUTPUT_TILE != 0
    if node.exact or not (
        has_candidates and node.type == node.source.type == FLOAT and filter_of(node).values.element_size() == 4
    ):
        return False
    return 2 * node.count * math.prod(example_shape(node.inputs[1].shape[1:])) >= _FEWEST_FLOPS


def _kind(layer: Node) -> str:
    shapes = [list(example_shape(operand.shape)) for operand in layer.inputs[:2]]
    window = dataclasses.astuple(layer.params) if layer.params else ()
    return (
        f"{layer.op.name} {shapes} {list(window)}{' clamped' * bool(layer.bounds)}{' shared' * filter_of(layer).shared}"
    )


def _alternatives(layer: Node) -> dict[str, Node]:
    """Each reading an input of its own."""
    source = Node(Virtual.INPUT, (), example_shape(layer.source.shape), 0)
    alone = layer.reading(source, shape=example_shape(layer.shape))
    built = {name: candidate.build(alone) for name, candidate in CANDIDATES.items() if candidate.op is layer.op}
    return {"direct": alone} | {name: node for name, node in built.items() if node}


def _choose(timings: dict[Node, Timings], budget: float) -> dict[Node, str]:
    """The best candidate that keeps each filter's size, then larger ones by the time that they save per byte."""
    choices, upgrades = {}, []
    for layer, measured in timings.items():
        known = [name for name, candidate in CANDIDATES.items() if name in measured and candidate.op is layer.op]
        extra = {"direct": 0.0} | {name: CANDIDATES[name].extra_bytes(layer) for name in known}
        cost = {name: measured[name] + size / _BYTES_PER_MILLISECOND for name, size in extra.items()}
        best = min((name for name in extra if not extra[name]), key=cost.__getitem__)
        best = choices[layer] = best if cost[best] <= _CLEARLY_AHEAD * cost["direct"] else "direct"
        for name, size in extra.items():
            if size and cost[name] <= _CLEARLY_AHEAD * cost[best]:
                upgrades.append(((cost[best] - cost[name]) / size, layer, name, cost, extra))
    for _, layer, name, cost, extra in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
        current = choices[layer]
        if cost[name] < cost[current] and extra[name] - extra[current] <= budget:
            budget -= extra[name] - extra[current]
            choices[layer] = name
    return {layer: name for layer, name in choices.items() if name != "direct"}
