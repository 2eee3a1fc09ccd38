"""The plans that are worth trying: for each price of noise, the one whose cost and noise together are least.

Static parts are cheap beside each other and dear beside the rest, since every border is a conversion. That makes the
choice a minimum cut.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from torch import fx

from xnnlower.backend.reading.calls import operator_of
from xnnlower.quantization.graph.parts import CARRIERS, Part, result_of
from xnnlower.quantization.measuring.grids import origin_of
from xnnlower.quantization.quantizer import Choices, Quantizer
from xnnlower.quantization.searching.losses import Losses
from xnnlower.quantization.searching.prices import stored_bytes, time_of

# The weight of size when speed is preferred, and the reverse. It decides where the other hardly differs.
_TIE_BREAKER = 0.03
_NOISE_PRICES = np.geomspace(1e-3, 1e9, 600)
# The flow is in 32-bit integers. The float model costs 1, and no cut that is worth having costs much more.
_UNITS, _PROHIBITIVE = 1e7, 50


@dataclasses.dataclass(frozen=True)
class Rung:
    choices: Choices
    cost: float  # About 1 for the float model.
    noise: float  # Over signal, as estimated.


@dataclasses.dataclass
class Border:
    """A tensor that is rounded if any part beside it is static, and converted unless all are."""

    parts: list[Part] = dataclasses.field(default_factory=list)
    has_float_side: bool = False


def borders_of(static: Collection[Part]) -> dict[fx.Node, Border]:
    """For the parts that may be static."""
    writers = {result_of(node): part for part in static for node in part.nodes}
    readers = {node for part in static for node in part.nodes}

    def leaks(tensor: fx.Node) -> bool:
        others = [user for user in tensor.users if user not in readers and operator_of(user) != "sym_size"]
        return any(operator_of(user) not in CARRIERS or leaks(user) for user in others)

    borders: dict[fx.Node, Border] = collections.defaultdict(lambda: Border(has_float_side=True))
    borders |= {tensor: Border([part], leaks(tensor)) for tensor, part in writers.items()}
    for part in static:
        for source in (source for node in part.nodes for source in part.sources(node)):
            borders[origin_of(source, writers)].parts.append(part)
    return dict(borders)


def ladder(quantizer: Quantizer, options: Mapping[Part, Collection[str]], losses: Losses, prefer: str) -> list[Rung]:
    """From the cheapest plan to the most accurate. A part with one option keeps it."""
    target, elements = quantizer.target, quantizer.mean_elements
    speed, size = (1, _TIE_BREAKER) if prefer == "speed" else (_TIE_BREAKER, 1)
    sized = [part for part in options if not part.obstacle]
    size /= sum(stored_bytes(part, "float32", target) for part in sized) or 1
    cpus = [
        (cpu, speed / len(target.row.rates) / (sum(time_of(cpu, x, "float32", elements, target) for x in sized) or 1))
        for cpu in target.row.rates
    ]

    def cost(part: Part, precision: str) -> float:
        time = sum(weight * time_of(cpu, part, precision, elements, target) for cpu, weight in cpus)
        return time + size * stored_bytes(part, precision, target)

    terms = {
        part: {x: (cost(part, x), min(losses.of_parts.get((part, x), 0.0), 1e9)) for x in options[part]}
        for part in sized
    }
    conversion = sum(weight * cpu.conversion for cpu, weight in cpus)
    borders = [
        (border, conversion * elements[tensor], min(losses.of_tensors[tensor], 1e9))
        for tensor, border in borders_of([part for part in sized if "static" in options[part]]).items()
    ]
    rungs: list[Rung] = []
    for price in _NOISE_PRICES:
        choices = _cheapest(terms, borders, price)
        if not rungs or choices != rungs[-1].choices:
            totals = np.sum([(0.0, 0.0), *(terms[part][precision] for part, precision in choices.items())], 0)
            for border, converting, loss in borders:
                sides = {choices[part] == "static" for part in border.parts}
                totals += (converting * (False in sides or border.has_float_side), loss) if True in sides else 0
            rungs.append(Rung(choices, *map(float, totals)))
    plain = {part: "float32" if "float32" in each else next(iter(each)) for part, each in terms.items()}
    return rungs if rungs[-1].choices == plain else [*rungs, Rung(plain, 1 + _TIE_BREAKER, 0.0)]


def time_over_float(quantizer: Quantizer, choices: Choices) -> dict[str, float]:
    """For each kind of CPU that the target stands for, the plan's time as a share of float32's."""
    target, elements = quantizer.target, quantizer.mean_elements
    borders = borders_of([part for part, precision in choices.items() if precision == "static"])
    converted = sum(
        elements[tensor]
        for tensor, border in borders.items()
        if border.has_float_side or any(choices[part] != "static" for part in border.parts)
    )
    # Groups of 32 have a kernel of their own, which is no faster than that of 8 bits.
    priced = {part: "dynamic" if x == "int4-groups" else x for part, x in choices.items() if not part.obstacle}
    ratios = {}
    for cpu in target.row.rates:
        own = sum(time_of(cpu, part, precision, elements, target) for part, precision in priced.items())
        plain = sum(time_of(cpu, part, "float32", elements, target) for part in priced)
        ratios[cpu.name] = (own + converted * cpu.conversion) / plain if plain else 1.0
    return ratios


def _cheapest(
    terms: Mapping[Part, Mapping[str, tuple[float, float]]], borders: list[tuple[Border, float, float]], price: float
) -> dict[Part, str]:
    """`terms` and `borders` hold each cost and its noise. The parts on the source's side of the cut are static."""
    source, sink = 0, 1
    index = {part: number for number, part in enumerate(terms, 2)}
    choices, edges = {}, list[tuple[int, int, float]]()
    for part, each in terms.items():
        totals = {precision: cost + price * noise for precision, (cost, noise) in each.items()}
        static = totals.pop("static", np.inf)
        choices[part] = min(totals, key=totals.__getitem__)
        excess = static - totals[choices[part]]
        edges.append((index[part], sink, excess) if excess > 0 else (source, index[part], -excess))
    count = 2 + len(terms)
    for border, converting, loss in borders:
        any_static, all_static, count = count, count + 1, count + 2
        edges.append((any_static, sink, converting + price * loss))
        edges.append((source, all_static, 0 if border.has_float_side else converting))
        for part in set(border.parts):
            edges += [(index[part], any_static, np.inf), (all_static, index[part], np.inf)]
    tails, heads, weights = zip(*edges, (source, sink, 0), strict=True)
    capacities = (np.minimum(weights, _PROHIBITIVE) * _UNITS).round().astype(np.int32)
    graph = sparse.csr_matrix((capacities, (tails, heads)), shape=(count, count))
    residual = graph - csgraph.maximum_flow(graph, source, sink).flow
    reached = set(csgraph.breadth_first_order(residual > 0, source, return_predecessors=False))
    return {part: "static" if index[part] in reached else other for part, other in choices.items()}
