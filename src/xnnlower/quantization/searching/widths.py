"""Gives each linear 4 or 8 bits and each lookup table 8, for a model too large to hold in several precisions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.backend.reading.calls import module_of
from xnnlower.backend.target import Target
from xnnlower.quantization.graph.parts import Kind, Part, makes_a_choice, parts_of
from xnnlower.quantization.graph.siblings import split_linear
from xnnlower.quantization.journal import Journal
from xnnlower.quantization.measuring.accuracy import decibels
from xnnlower.quantization.measuring.moments import moments_in_turn
from xnnlower.quantization.rounding.builder import Builder
from xnnlower.quantization.rounding.conditioning import Basis, mixed_block
from xnnlower.quantization.rounding.forms import Form, Forms, in_basis, tied_lookup
from xnnlower.quantization.rounding.integers import Rounded, round_to_nearest
from xnnlower.quantization.searching.sensitive_rows import Budget, costliest_rows, sensitivities
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Layer:
    """How one matrix is stored, or a run of its rows."""

    module: str
    rows: int
    columns: int
    bits: int
    reason: str  # Why it has more bits than the rest, if it has.
    decibels: float  # Its own signal over the noise of its rounded weights.


@torch.no_grad()
def quantize_weights(
    module: fx.GraphModule,
    samples: Sequence[Sequence[Any]],
    bits: int,
    budget: Budget | None,
    progress: Progress,
    journal: Journal | None = None,
) -> list[Layer]:
    """Change the module in place. Its linears then take inputs that are rounded to 8 bits at run time."""
    journal = journal or Journal()
    parts = [part for part in parts_of(module) if not part.obstacle]
    linears = [part for part in parts if part.kind is Kind.LINEAR and not makes_a_choice(part)]
    tables = {part.storage: part for part in parts if part.kind is Kind.TABLE}
    tied = {layer: tables.pop(layer.storage) for layer in linears if layer.storage in tables}
    reasons = {layer: _need_for_8_bits(layer, layer in tied) * (bits < 8) for layer in linears}
    if budget and (costs := journal.get("costs")) is None:
        progress("Finding the rows that need 8 bits")
        journal.put("costs", costs := sensitivities(module, linears, budget))
    forms = _rounded(module, {layer: 8 if reasons[layer] else bits for layer in linears}, samples, journal, progress)
    wide = {}
    if budget:
        pairs = zip(linears, costs, strict=True)
        harms = {x: cost * _parts(forms[x])[0].errors for x, cost in pairs if not reasons[x]}
        wide = costliest_rows(harms, budget.share)

    chosen: dict[Part, Form] = {}
    lookups: dict[Part, Form | None] = {}
    for layer in linears:
        form, rows = forms.pop(layer), wide.get(layer, range(0))
        if len(rows) == len(layer.weight):
            form, reasons[layer], rows = _widened(layer, form), "the most sensitive", range(0)
        if layer in tied:
            lookups[tied[layer]] = tied_lookup(layer.weight, form, 0 if rows.start else rows.stop)
        if not rows:
            chosen[layer] = form
            continue
        pieces = split_linear(module, layer, rows.start or rows.stop)
        narrow, sensitive = pieces if rows.start else pieces[::-1]
        rounded, basis = _parts(form)
        kept = slice(rows.start) if rows.start else slice(rows.stop, None)
        chosen[narrow] = in_basis(narrow, Rounded(rounded.values[kept], rounded.scales[kept], bits), basis, form.noise)
        chosen[sensitive] = _widened(sensitive, form)
        reasons[narrow], reasons[sensitive] = "", "the most sensitive"
    for table in tables.values():
        chosen[table], reasons[table] = Forms({}, [], Target()).of(table, "int8"), "a lookup table" * (bits < 8)

    builder = Builder(module, in_place=True)
    for part, each in (chosen | lookups).items():
        if each:
            builder.replace(part, each)
    builder.finish()
    return [
        Layer(_name(x), len(x.weight), x.weight.shape[1], 8 if reasons[x] else bits, reasons[x], decibels(form.noise))
        for x, form in chosen.items()
    ]


def _rounded(
    module: fx.GraphModule,
    widths: Mapping[Part, int],
    samples: Sequence[Sequence[Any]],
    journal: Journal,
    progress: Progress,
) -> dict[Part, Form]:
    steps, forms = {layer: f"layer{number}" for number, layer in enumerate(widths)}, {}
    for layer, step in steps.items():
        if kept := journal.get(step):
            forms[layer] = in_basis(layer, Rounded(**kept["rounded"]), Basis(**kept["basis"]), kept["noise"])
    if forms:
        progress(f"Resuming after {len(forms)} of {len(widths)} layers")
    for layer, moments in moments_in_turn(module, [layer for layer in widths if layer not in forms], samples):
        progress(f"Rounding layer {len(forms) + 1} of {len(widths)}")
        if not moments.mean.isfinite().all():
            raise ToolError(f"the calibration samples give {_name(layer)} an input that is NaN or infinite")
        forms[layer] = form = Forms({layer: moments}, ["rounding"], Target()).conditioned(layer, widths[layer])
        journal.put(steps[layer], {"rounded": vars(form.rounded), "basis": vars(form.basis), "noise": form.noise})
    return forms


def _parts(form: Form) -> tuple[Any, Basis]:
    assert form.basis
    return form.rounded, form.basis


def _widened(layer: Part, narrow: Form) -> Form:
    _, basis = _parts(narrow)
    rounded = round_to_nearest(weight := basis.of_weight(layer.weight), 8)
    return in_basis(layer, rounded, basis, rounded.noise(weight))


def _name(part: Part) -> str:
    return module_of(part.nodes[0]) or part.nodes[0].name


def _need_for_8_bits(linear: Part, is_table: bool) -> str:
    if linear.weight.shape[1] % 2:
        return "an odd width"
    return "also a lookup table, of a width that 16 does not divide" * (is_table and mixed_block(linear.weight) == 1)
