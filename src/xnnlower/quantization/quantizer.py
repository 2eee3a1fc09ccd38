"""Calibrates a program once, and then builds it in whichever precisions are asked for."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.observer import HistogramObserver

from xnnlower.backend.target import Target
from xnnlower.loading.programs import export_like
from xnnlower.quantization.graph.parts import Kind, Part, parts_of, result_of
from xnnlower.quantization.graph.tidying import tidy_module
from xnnlower.quantization.graph.unread_rows import skip_unread_rows
from xnnlower.quantization.measuring.grids import Grid, Placement, robust_grid
from xnnlower.quantization.measuring.interpreter import Samples, results_of, watch
from xnnlower.quantization.measuring.survey import Survey
from xnnlower.quantization.rounding.balancing import balance, links_of
from xnnlower.quantization.rounding.builder import Builder
from xnnlower.quantization.rounding.forms import STOCK_OBSERVER, Form, Forms, tied_lookup
from xnnlower.support.report import Progress

Choices = Mapping[Part, str]  # Each part's precision.


class Quantizer:
    survey: Survey
    forms: Forms

    def __init__(self, program: ExportedProgram, target: Target, progress: Progress) -> None:
        self.program, self.target, self.progress = program, target, progress
        self.module = tidy_module(program)
        self.parts = parts_of(self.module)
        linears = {part.storage: part for part in self.parts if part.kind is Kind.LINEAR and not part.obstacle}
        self._tied = {part: linears.get(part.storage) for part in self.parts if part.kind is Kind.TABLE}
        self._grid: Callable[[tuple[fx.Node, ...]], Grid] = functools.cache(self._robust_grid)
        self._observed: dict[tuple[fx.Node, ...], Grid] = {}

    @torch.no_grad()
    def calibrate(self, samples: Samples, refine: Collection[str], ranged: Collection[Part]) -> None:
        """`ranged` are the parts that may become static. What is learnt of a part does not depend on them."""
        self.samples, self._refine = samples, refine
        parts = [part for part in self.parts if not part.obstacle]
        if refine:
            skip_unread_rows(self.module)
        if links := links_of(self.module, parts, refine):
            self._watch("Measuring channels", lambda node, value: links[node].see(value) if node in links else None)
            balance(self.module, links.values())
        self.survey = Survey(parts, refine, ranged)
        self._watch("Calibrating", self.survey.see)
        for part in parts:
            part.obstacle = self.survey.obstacle(part)
        self.forms = Forms(self.survey.moments, refine, self.target)

    @property
    def mean_elements(self) -> dict[fx.Node, float]:
        return {node: total / len(self.samples) for node, total in self.survey.elements.items()}

    def placement(self, choices: Choices) -> Placement:
        static = [part for part, precision in choices.items() if precision == "static"]
        return Placement.of(self.module.graph, static, shares_averages="ranges" not in self._refine)

    def grids(self, groups: Collection[Collection[fx.Node]]) -> dict[fx.Node, Grid]:
        keys = [tuple(group) for group in groups]
        if "ranges" in self._refine:
            return {tensor: self._grid(key) for key in keys for tensor in key}
        options = {"qscheme": torch.per_tensor_affine, "quant_min": -128, **STOCK_OBSERVER}
        if observers := {key: HistogramObserver(**options) for key in keys if key not in self._observed}:
            by_tensor = {tensor: observer for key, observer in observers.items() for tensor in key}
            self._watch("Measuring ranges", lambda node, value: by_tensor[node](value) if node in by_tensor else None)
            for key, observer in observers.items():
                self._observed[key] = Grid(*(value.item() for value in observer.calculate_qparams()))
        return {tensor: self._observed[key] for key in keys for tensor in key}

    def results(self, choices: Choices, samples: Samples) -> list[list[Any]]:
        """Those of the quantized model, in eager."""
        builder = self._built(choices)
        weights = {node: function(*arguments) for node, (function, *arguments) in builder.weights.items()}
        return results_of(builder.module, self.program, samples, weights)

    def export(self, choices: Choices) -> ExportedProgram:
        if set(choices.values()) <= {"float32"}:
            return self.program
        return export_like(self.program, self._built(choices).module, self.samples[0])

    def _watch(self, step: str, see: Callable[[fx.Node, torch.Tensor], None]) -> None:
        count = len(self.samples)
        for number in watch(self.module, self.program, self.samples, see):
            if (number - 1) % max(count // 4, 8) == 0:
                self.progress(f"{step}: sample {number} of {count}")

    def _robust_grid(self, tensors: tuple[fx.Node, ...]) -> Grid:
        # What only carries another tensor's elements says nothing new.
        own = [x for x in tensors if x.all_input_nodes[:1] not in ([other] for other in tensors)]
        return robust_grid([self.survey.histograms[tensor] for tensor in own])

    @torch.no_grad()
    def _built(self, choices: Choices) -> Builder:
        placement, builder = self.placement(choices), Builder(self.module)
        grids = self.grids(placement.groups)
        for part, precision in choices.items():
            if precision != "float32" and part.kind is not Kind.JOIN:
                form = self._static_form(part, grids) if precision == "static" else self.forms.of(part, precision)
                linear = self._tied.get(part)
                if linear and (precision, choices.get(linear)) == ("int8", "dynamic"):
                    form = self._shared_lookup(part, linear)
                builder.replace(part, form)
        readers = {node for part, precision in choices.items() if precision == "static" for node in part.nodes}
        for tensor, grid in grids.items():
            builder.round(tensor, grid, None if tensor in placement.for_all else readers)
        builder.finish()
        return builder

    def _shared_lookup(self, table: Part, linear: Part) -> Form:
        """Reads the bytes of a linear with the same weight, which a file then stores once."""
        form = tied_lookup(table.weight, self.forms.of(linear, "dynamic"))
        assert form is not None
        if linear.storage == table.storage:
            return form
        # Balancing has scaled the linear's columns since.
        gains = (table.weight.norm(dim=0) / linear.weight.norm(dim=0)).nan_to_num(1)
        return dataclasses.replace(form, after=((torch.mul, gains),))

    def _static_form(self, layer: Part, grids: Mapping[fx.Node, Grid]) -> Form:
        step = min(grids[node.all_input_nodes[0]].scale for node in layer.nodes)
        result = max(grids[result_of(node)].scale for node in layer.nodes)
        # XNNPACK holds a bias in 32 bits, and shifts a sum by 31 at most.
        return self.forms.static(layer, lambda bias: bias.clamp(min=result) / step / 2**29)
