"""Replaces each heavy convolution with the fastest of its equivalent lowerings."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.progress import track

from xnnlower.backend.ir import FLOAT, Node, Virtual, in_order
from xnnlower.backend.options import Tuning
from xnnlower.backend.passes.operands import filter_of
from xnnlower.backend.passes.pipeline import tidy
from xnnlower.backend.sizes import count_varying, example_shape
from xnnlower.backend.tuning import unrolling, winograd
from xnnlower.backend.tuning.cache import Cache, Timings
from xnnlower.backend.tuning.measuring import measure
from xnnlower.serialization.graph import Op


@dataclasses.dataclass(frozen=True)
class Candidate:
    build: Callable[[Node], Node | None]
    growth_per_axis: float = 1  # Of the filter, for each axis along which it has more than one tap.

    def extra_bytes(self, layer: Node) -> float:
        axes = (layer.params.kernel_height > 1) + (layer.params.kernel_width > 1)
        return 4 * layer.inputs[1].count * (self.growth_per_axis**axes - 1)


# The cache knows candidates by these names.
CANDIDATES = {
    "direct": Candidate(lambda layer: layer),
    "one product": Candidate(unrolling.as_one_product),
    "product per row": Candidate(unrolling.as_product_per_row),
    "product per tap": Candidate(unrolling.as_product_per_tap),
    "winograd 2": Candidate(functools.partial(winograd.winograd, winograd.TWO), 4 / 3),
    "winograd 4": Candidate(functools.partial(winograd.winograd, winograd.FOUR), 2),
}
_FEWEST_FLOPS = 2_000_000
# A candidate must take at most this share of the time of the one that it replaces.
_CLEARLY_AHEAD = 0.93
# Transformed filters may add this much to a delegate's weights.
_MOST_GROWTH = 1.0
# Timed alone, a layer finds its filter in the last cache level. In a model it comes from memory.
_BYTES_PER_MILLISECOND = 2e7


def tune(outputs: Sequence[Node], tuning: Tuning) -> list[Node]:
    order = in_order(outputs)
    kinds = collections.defaultdict(list)
    for node in filter(_is_tunable, order):
        kinds[_kind(node)].append(node)
    if not kinds:
        return list(outputs)
    cache = Cache(tuning.cache, tuning.threads)
    unknown = [kind for kind in kinds if cache.get(kind) is None]
    console = Console(stderr=True)
    for kind in track(unknown, "Tuning", console=console, transient=True) if unknown and sys.stderr.isatty() else unknown:
        cache.put(kind, _timings(kinds[kind][0], tuning.threads))
    budget = _MOST_GROWTH * sum(node.params.values.nbytes for node in order if node.op is Virtual.CONSTANT)
    choices = _choose({layer: cache.get(kind) or {} for kind, layers in kinds.items() for layer in layers}, budget)
    new: dict[Node, Node] = {}
    for node in order:
        current = node.but(inputs=tuple(new[source] for source in node.inputs))
        new[node] = (node in choices and CANDIDATES[choices[node]].build(current)) or current
        for fresh in in_order([new[node]], set(current.inputs)) if node in choices else ():
            fresh.origins = node.origins
    return tidy([new[node] for node in outputs])


def _is_tunable(node: Node) -> bool:
    if node.op is not Op.Conv2d or node.params.groups > 1 or count_varying(node.source.shape[1:]):
        return False
    is_float = node.type == node.source.type == FLOAT and filter_of(node).values.element_size() == 4
    return is_float and 2 * node.count * node.params.taps * node.params.group_input_channels >= _FEWEST_FLOPS


def _kind(layer: Node) -> str:
    window = " ".join(map(str, dataclasses.astuple(layer.params)))
    return f"Conv2d {list(example_shape(layer.source.shape))} {window}{' clamped' * bool(layer.bounds)}"


def _timings(layer: Node, threads: int) -> Timings:
    source = Node(Virtual.INPUT, (), example_shape(layer.source.shape), 0)
    alone = layer.reading(source, shape=example_shape(layer.shape))
    built = {name: candidate.build(alone) for name, candidate in CANDIDATES.items()}
    return measure({name: node for name, node in built.items() if node is not None}, source, threads)


def _choose(timings: dict[Node, Timings], budget: float) -> dict[Node, str]:
    """The best candidate that keeps each filter's size, then larger ones by the time that they save per byte."""
    choices, upgrades = {}, []
    for layer, measured in timings.items():
        extra = {name: CANDIDATES[name].extra_bytes(layer) for name in sorted(measured) if name in CANDIDATES}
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
