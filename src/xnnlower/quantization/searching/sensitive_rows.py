"""Finds the rows of weights whose rounding harms the outputs most, such as attention's values and frequent tokens."""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.parts import Part
from xnnlower.quantization.graph.routed import routed_linear, summed_by_row
from xnnlower.quantization.graph.stored import operands
from xnnlower.quantization.searching.losses import with_gradient

_TILE = 32  # Rows.
_PRICE_OF_A_CUT = 30_000  # One more node takes about as long as so many weights in 8 bits instead of 4.
_PRICES = [2 ** (step / 64) for step in range(-6400, 6400)]


@dataclasses.dataclass(frozen=True)
class Budget:
    """The share of the weights that may have 8 bits, and how to find those that need them most."""

    share: float
    samples: Sequence[Sequence[Any]]
    # From the graph's outputs to a scalar whose gradient is a random direction of the kind that the user cares about.
    loss: Callable[[Any], torch.Tensor]


def sensitivities(module: fx.GraphModule, linears: Sequence[Part], budget: Budget) -> list[torch.Tensor]:
    """For each output of each linear, the loss's square gradient, summed over the inputs. Errors cost in proportion."""
    owners = {node: layer for layer in linears for node in layer.nodes}
    totals: dict[Part, Any] = collections.defaultdict(float)

    class Watcher(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if node not in owners:
                return result
            if node.target is not routed_linear:
                return with_gradient(result, lambda gradient: add(node, gradient.square()))
            *_, source, experts = operands(node)
            chosen = self.env[source]
            return with_gradient(result, lambda gradient: add(node, summed_by_row(gradient.square(), chosen, experts)))

    def add(node: fx.Node, squares: torch.Tensor) -> None:
        totals[owners[node]] += squares.reshape(-1, squares.shape[-1]).sum(0)

    with torch.enable_grad():
        for sample in budget.samples:
            budget.loss(Watcher(module).run(*sample)).backward()
    return [totals[layer] + torch.zeros(len(layer.weight)) for layer in linears]


def costliest_rows(harms: Mapping[Part, torch.Tensor], share: float) -> dict[Part, range]:
    """8 bits all but remove a row's harm, so they go where it is largest for each weight.

    A layer gets them in its first rows, its last, all or none. So its results need no reordering.
    """

    def chosen(price: float) -> dict[Part, range]:
        return {layer: _best_rows(layer, harm, price) for layer, harm in harms.items()}

    def fits(price: float) -> bool:
        return sum(len(rows) * layer.weight.shape[1] for layer, rows in chosen(price).items()) <= room

    room = share * sum(layer.weight.numel() for layer in harms)
    lowest = _PRICES[bisect.bisect_left(_PRICES, True, hi=len(_PRICES) - 1, key=fits)]
    return {layer: rows for layer, rows in chosen(lowest).items() if rows}


def _best_rows(layer: Part, harm: torch.Tensor, price: float) -> range:
    """`price` is the harm that 8 bits must remove for each weight."""
    count = len(harm)
    gains = torch.cat([torch.zeros(1), (harm.double() - price * layer.weight.shape[1]).cumsum(0)])
    options = {range(0): 0.0, range(count): float(gains[-1])}
    if len(cuts := gains[_TILE:count:_TILE]) and len(layer.nodes) == 1 and layer.nodes[0].target is not routed_linear:
        end, start = (_TILE * (1 + int(index)) for index in (cuts.argmax(), cuts.argmin()))
        options[range(end)] = float(gains[end]) - price * _PRICE_OF_A_CUT
        options[range(start, count)] = float(gains[-1] - gains[start]) - price * _PRICE_OF_A_CUT
    return max(options, key=options.__getitem__)
