"""Which tensors static int8 rounds, and over what range."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from xnnlower.backend.reading.calls import operator_of
from xnnlower.quantization.graph.parts import AVERAGES, CARRIERS, Part, result_of

_BINS = 512
# A sample that reaches this many times further than three quarters of them do says nothing of the range.
_FENCE = 4
_CLIPS = torch.logspace(-4, 0, 33, base=2)


class Grid(NamedTuple):
    scale: float
    zero_point: int

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return (x / self.scale).round_().clamp_(-128 - self.zero_point, 127 - self.zero_point).mul_(self.scale)


@dataclasses.dataclass
class Placement:
    """Where a set of static parts needs its tensors rounded."""

    groups: list[list[fx.Node]]  # The tensors of a group have one grid.
    for_all: set[fx.Node]  # Every reader gets these rounded. The others are rounded for static readers alone.

    @staticmethod
    def of(graph: fx.Graph, static: Collection[Part], shares_averages: bool) -> Placement:
        owners = {node: part for part in static for node in part.nodes}
        groups: dict[fx.Node, list[fx.Node]] = {}
        for_all = set()

        def add(*tensors: fx.Node) -> None:
            merged = list(dict.fromkeys(member for tensor in tensors for member in groups.get(tensor, [tensor])))
            groups.update(dict.fromkeys(merged, merged))

        for node in graph.nodes:
            operator = operator_of(node)
            if node in owners:
                tensors = [*owners[node].sources(node), result_of(node)]
                for_all.add(result_of(node))
                is_shared = operator == "cat" or (shares_averages and operator in AVERAGES)
                for group in [tensors] if is_shared else [[tensor] for tensor in tensors]:
                    add(*group)
            elif operator in CARRIERS and node.all_input_nodes[0] in for_all:
                for_all.add(node)
                add(node.all_input_nodes[0], node)
        return Placement(list({id(group): group for group in groups.values()}.values()), for_all)


def origin_of(tensor: fx.Node, results: Collection[fx.Node]) -> fx.Node:
    """The one among `results` whose elements the tensor carries, or else the tensor itself."""
    node = tensor
    while node not in results and operator_of(node) in CARRIERS:
        node = node.all_input_nodes[0]
    return node if node in results else tensor


class Histogram(NamedTuple):
    """One sample's values of a tensor, without its zeros, which every grid holds."""

    low: float
    high: float
    counts: torch.Tensor

    @staticmethod
    def of(value: torch.Tensor) -> Histogram:
        low, high = (float(end) for end in torch.aminmax(value))
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            return Histogram(0.0, 0.0, torch.zeros(_BINS))
        counts = torch.histc(value, _BINS, low, high)
        counts[min(int(-low / (high - low) * _BINS), _BINS - 1)] -= value.numel() - torch.count_nonzero(value)
        return Histogram(low, high, counts.clamp_(min=0))


def robust_grid(tensors: Sequence[Sequence[Histogram]]) -> Grid:
    """The grid with the least square error for these tensors, over the samples that are no outliers."""
    kept = [each for histograms in tensors for each in _without_outliers(histograms)]
    if not kept:
        return Grid(1.0, 0)
    low, high = min(each.low for each in kept), max(each.high for each in kept)
    middles = (torch.arange(_BINS) + 0.5) / _BINS
    places = torch.cat([(each.low - low + middles * (each.high - each.low)) / (high - low) for each in kept])
    counts = torch.histogram(places, _BINS, range=(0, 1), weight=torch.cat([each.counts for each in kept])).hist
    values, counts = low + middles.double() * (high - low), counts.double()
    lows, highs = low * _CLIPS.double()[:, None], high * _CLIPS.double()[:, None]
    below, above = (lows - values).clamp(min=0).square() @ counts, (values - highs).clamp(min=0).square() @ counts
    steps = (highs.T - lows) / 255
    best = int((below[:, None] + above + counts.sum() * steps.square() / 12).argmin())
    scale = max(float(steps.flatten()[best]), 2.0**-60)
    return Grid(scale, min(round(-float(lows[best // len(_CLIPS)]) / scale), 255) - 128)


def _without_outliers(histograms: Sequence[Histogram]) -> list[Histogram]:
    widths = sorted(each.high - each.low for each in histograms if each.high > each.low)
    return [each for each in histograms if widths and 0 < each.high - each.low <= _FENCE * widths[3 * len(widths) // 4]]
