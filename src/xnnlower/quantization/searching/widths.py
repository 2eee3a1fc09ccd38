"""Gives each linear 4 or 8 bits and each lookup table 8, for a model too large to hold in several precisions."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.backend.reading.calls import module_of
from xnnlower.backend.target import Target
from xnnlower.quantization.graph.parts import Kind, Part, parts_of
from xnnlower.quantization.graph.stored import release
from xnnlower.quantization.measuring.accuracy import decibels
from xnnlower.quantization.measuring.moments import moments_in_turn
from xnnlower.quantization.rounding.builder import Builder
from xnnlower.quantization.rounding.conditioning import mixed_block
from xnnlower.quantization.rounding.forms import Form, Forms, tied_lookup
from xnnlower.quantization.searching.losses import with_gradient
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Layer:
    """How one matrix is stored."""

    module: str
    rows: int
    columns: int
    bits: int
    reason: str  # Why it has more bits than the rest, if it has.
    decibels: float  # Its own signal over the noise of its rounded weights, on the calibration samples.


@dataclasses.dataclass(frozen=True)
class Budget:
    """The share of the weights that may have 8 bits, and how to find those that need them most."""

    share: float
    samples: Sequence[Sequence[Any]]
    # From the graph's outputs to a scalar whose gradient is a random direction of the kind that the user cares about.
    loss: Callable[[Any], torch.Tensor]


@torch.no_grad()
def quantize_weights(
    module: fx.GraphModule, samples: Sequence[Sequence[Any]], bits: int, budget: Budget | None, progress: Progress
) -> list[Layer]:
    """Change the module in place. Its linears then take inputs that are rounded to 8 bits at run time."""
    parts = [part for part in parts_of(module) if not part.obstacle]
    linears = [part for part in parts if part.kind is Kind.LINEAR]
    tables = {part.storage: part for part in parts if part.kind is Kind.TABLE}
    tied = {layer: tables.pop(layer.storage) for layer in linears if layer.storage in tables}
    if budget:
        progress("Finding the layers that need 8 bits")
    costs = _sensitivities(module, linears, budget) if budget else {}

    chosen, wide, reasons = dict[Part, Form](), dict[Part, Form](), dict[Part, str]()
    for layer, moments in moments_in_turn(module, linears, samples):
        progress(f"Rounding layer {len(chosen) + 1} of {len(linears)}")
        if not moments.mean.isfinite().all():
            raise ToolError(f"the calibration samples give {_name(layer)} an input that is NaN or infinite")
        forms = Forms({layer: moments}, ["rounding"], Target())
        reasons[layer] = _need_for_8_bits(layer, layer in tied) * (bits < 8)
        chosen[layer] = forms.conditioned(layer, 8 if reasons[layer] else bits)
        if layer in costs and not reasons[layer]:
            wide[layer] = forms.conditioned(layer, 8, corrects=False)
        layer.weight = layer.weight.to("meta")
        release(module, layer.nodes[0].all_input_nodes[1])
    for layer in _costliest({layer: chosen[layer] for layer in wide}, costs, budget.share) if budget else ():
        chosen[layer], reasons[layer] = wide[layer], "the most sensitive"
    for table in tables.values():
        chosen[table], reasons[table] = Forms({}, [], Target()).of(table, "int8"), "a lookup table" * (bits < 8)

    builder = Builder(module, in_place=True)
    for part, form in chosen.items():
        builder.replace(part, form)
        if part in tied and (lookup := tied_lookup(tied[part].weight, form)):
            builder.replace(tied[part], lookup)
    builder.finish()
    return [
        Layer(_name(x), len(x.weight), x.weight.shape[1], 8 if reasons[x] else bits, reasons[x], decibels(form.noise))
        for x, form in chosen.items()
    ]


def _name(part: Part) -> str:
    return module_of(part.nodes[0]) or part.nodes[0].name


def _need_for_8_bits(linear: Part, is_table: bool) -> str:
    if linear.weight.shape[1] % 2:
        return "an odd width"
    return "also a lookup table, of a width that 16 does not divide" * (is_table and mixed_block(linear.weight) == 1)


def _sensitivities(module: fx.GraphModule, linears: Collection[Part], budget: Budget) -> dict[Part, torch.Tensor]:
    """For each output of each linear, the loss's square gradient, summed over the rows. Errors cost in proportion."""
    owners = {node: layer for layer in linears for node in layer.nodes}
    totals: dict[Part, Any] = collections.defaultdict(float)

    class Watcher(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            def add(gradient: torch.Tensor) -> None:
                totals[owners[node]] += gradient.reshape(-1, gradient.shape[-1]).square().sum(0)

            result = super().run_node(node)
            return with_gradient(result, add) if node in owners else result

    with torch.enable_grad():
        for sample in budget.samples:
            budget.loss(Watcher(module).run(*sample)).backward()
    return dict(totals)


def _costliest(narrow: dict[Part, Form], costs: dict[Part, torch.Tensor], share: float) -> Iterator[Part]:
    """8 bits all but remove a layer's error, so they go where it costs most for each weight."""

    def harm(layer: Part) -> float:
        rounded = narrow[layer].rounded
        assert rounded and rounded.errors is not None
        return float(costs[layer] @ rounded.errors) / layer.weight.numel()

    room = share * sum(layer.weight.numel() for layer in narrow)
    for layer in sorted(narrow, key=harm, reverse=True):
        if layer.weight.numel() <= room:
            room -= layer.weight.numel()
            yield layer
