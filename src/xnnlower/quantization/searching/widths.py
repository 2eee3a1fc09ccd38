"""Rounds a graph's linears to 4 or 8 bits and its lookup tables to 8, with the help of calibration samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import fx

from xnnlower.backend.reading.calls import module_of
from xnnlower.quantization.graph.stored import (
    drop_unused_tensors,
    operands,
    release_weight,
    stored_linears,
    stored_matrix,
    weight_of,
)
from xnnlower.quantization.measuring.accuracy import decibels
from xnnlower.quantization.measuring.moments import Loss, Sample, input_moments, sensitivities
from xnnlower.quantization.rounding.builder import replace_linear, replace_lookup, replace_tied_lookup
from xnnlower.quantization.rounding.conditioning import Basis
from xnnlower.quantization.rounding.integers import Rounded, round_to_nearest, round_with_correction
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Progress

aten = torch.ops.aten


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
class Allowance:
    """The share of the weights that may have 8 bits, and how to find those that need them most."""

    share: float
    samples: Sequence[Sample]
    loss: Loss


@dataclasses.dataclass
class _Choice:
    basis: Basis
    rounded: Rounded
    errors: torch.Tensor  # Each output's mean square error.
    bits: int
    reason: str
    wide: Rounded | None  # In 8 bits, for a layer that has fewer and may yet get them.
    noises: dict[int, float]  # By bits.


@torch.no_grad()
def quantize_weights(
    module: fx.GraphModule, samples: Sequence[Sample], bits: int, allowance: Allowance | None, progress: Progress
) -> list[Layer]:
    """Change the module in place. Its linears then take inputs that are rounded to 8 bits at run time."""
    linears = stored_linears(module)
    lookups = [
        node
        for node in module.graph.find_nodes(op="call_function", target=aten.embedding.default)
        if stored_matrix(module, operands(node)[0]) is not None
    ]
    tables = {_identity(module, node) for node in lookups}
    costs = {}
    if allowance:
        progress("Finding the layers that need 8 bits")
        costs = sensitivities(module, set(linears), allowance.samples, allowance.loss)

    choices: dict[fx.Node, _Choice] = {}
    for node, moments in input_moments(module, linears, samples):
        progress(f"Rounding layer {len(choices) + 1} of {len(linears)}")
        if not moments.isfinite().all():
            raise ToolError(
                f"the calibration samples give {module_of(node) or node.name} an input that is NaN or infinite"
            )
        is_table = _identity(module, node) in tables
        choices[node] = _choose(weight_of(module, node), moments, bits, is_table)
        if not is_table:
            release_weight(module, node)
    if allowance:
        _widen_the_costliest(choices, costs, allowance.share)

    layers = [_layer(module, node, x.bits, x.reason, x.noises[x.bits]) for node, x in choices.items()]
    tied = {_identity(module, node): choice for node, choice in choices.items()}
    for node in lookups:
        if choice := tied.get(_identity(module, node)):
            replace_tied_lookup(module, node, choice.basis, choice.rounded, choice.bits)
        else:
            rounded = round_to_nearest(table := weight_of(module, node), 8)
            layers.append(_layer(module, node, 8, "a lookup table" * (bits < 8), rounded.noise(table)))
            replace_lookup(module, node, rounded)
    for node, choice in choices.items():
        replace_linear(module, node, choice.basis, choice.rounded)
    drop_unused_tensors(module)
    module.recompile()
    return layers


def _choose(weight: torch.Tensor, moments: torch.Tensor, bits: int, is_table: bool) -> _Choice:
    basis, reason = Basis.choose(weight, moments), ""
    if bits < 8 and weight.shape[1] % 2:
        bits, reason = 8, "an odd width"
    elif bits < 8 and is_table and basis.mixer is None:
        bits, reason = 8, "also a lookup table, of a width that 16 does not divide"
    weight, moments = basis.of_weight(weight), basis.of_moments(moments)
    rounded, errors = round_with_correction(weight, bits, moments)
    wide = round_to_nearest(weight, 8) if bits < 8 else None
    noises = {width: each.noise(weight, moments) for width, each in ((8, wide), (bits, rounded)) if each}
    return _Choice(basis, rounded, errors, bits, reason, wide, noises)


def _widen_the_costliest(choices: dict[fx.Node, _Choice], costs: dict[fx.Node, torch.Tensor], share: float) -> None:
    """8 bits all but remove a layer's error, so they go where it costs most for each weight."""
    sizes = {node: choice.rounded.values.numel() for node, choice in choices.items() if choice.wide}
    harm = {node: float(costs[node] @ choices[node].errors) / sizes[node] for node in sizes if node in costs}
    room = share * sum(sizes.values())
    for node in sorted(harm, key=harm.__getitem__, reverse=True):
        choice = choices[node]
        if choice.wide and sizes[node] <= room:
            room -= sizes[node]
            choice.rounded, choice.bits, choice.reason = choice.wide, 8, "the most sensitive"


def _layer(module: fx.GraphModule, node: fx.Node, bits: int, reason: str, noise: float) -> Layer:
    rows, columns = weight_of(module, node).shape
    return Layer(module_of(node) or node.name, rows, columns, bits, reason, decibels(noise))


def _identity(module: fx.GraphModule, node: fx.Node) -> tuple[object, ...]:
    matrix = weight_of(module, node)
    return matrix.data_ptr(), matrix.shape, matrix.stride()
