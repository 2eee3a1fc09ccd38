"""Compares a .pte with eager PyTorch, on ExecuTorch's runtime set up as on a phone."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from xnnlower.judging import ceilings
from xnnlower.judging.ceilings import Allowance
from xnnlower.judging.comparing import Check, check, compare, default_tolerance, float_tolerance, last_outputs
from xnnlower.judging.divergence import Divergence, first_divergence
from xnnlower.judging.layerwise import Twin
from xnnlower.judging.sensitivity import jittered, rounding_allowance
from xnnlower.judging.sequences import check_sequence
from xnnlower.loading.programs import is_quantized, run_eagerly
from xnnlower.loading.sizes import at_other_sizes, shapes_of
from xnnlower.loading.state import written_buffers
from xnnlower.pipeline.preparing import Prepared
from xnnlower.quantization.measuring.accuracy import output_accuracy
from xnnlower.serialization.pte import read_pte, xnnpack_graphs
from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.stock.runner import Runner
from xnnlower.support.errors import ToolError, failing_as, one_line
from xnnlower.support.report import Progress, Report

_SAME = 1e-4  # Two files that differ by less compute the same.


@dataclasses.dataclass(frozen=True)
class _EagerRun:
    arguments: list[Any]
    expected: list[Any]
    unquantized: list[Any] | None  # The float model's results, if `quantize` was given.


@dataclasses.dataclass(frozen=True)
class Verification(Report):
    passed: bool
    tolerance: float
    checks: list[Check]
    divergence: Divergence | None
    quantization_error: float | None  # What `quantize` itself changed, in eager, on the first inputs.
    tensors_checked: int = 0  # Between quantized layers, each against eager on the same inputs.
    allowances: list[Allowance] = dataclasses.field(default_factory=list)  # Those that the file needed to pass.


def verify_prepared(
    prepared: Prepared,
    pte: Bundle,
    tolerance: Allowance | None,
    process: StockProcess,
    progress: Progress,
    emulator: Runner | None = None,
) -> Verification:
    progress("Checking against eager")
    allowances = []
    if stock_runtime.core_library() is None:
        allowances.append(Allowance("no weight cache", "this executorch wheel can't turn it on, as phones have it"))
    parts = {
        name: _verify_method(prepared, name, pte, tolerance, process, progress, emulator) for name in prepared.programs
    }
    checks = [each for part in parts.values() for each in part.checks]
    allowances += [each for part in parts.values() for each in part.allowances]
    if not any(each.problem or each.noise is not None for each in checks):
        limits = {name: part.tolerance for name, part in parts.items()}
        checks += check_sequence(prepared, pte, limits, tolerance is None, process, allowances)
    elif any(map(written_buffers, prepared.programs.values())) and not any(each.problem for each in checks):
        allowances.append(Allowance("state unchecked", "the first call drifts already, so later ones tell nothing"))
    for each in checks:
        limit = tolerance or default_tolerance(prepared.programs[each.method], prepared.precision)
        if each.error > ceilings.PLAIN and limit.limit > ceilings.PLAIN and not each.problem:
            allowances.append(limit)
    allowances = list(dict.fromkeys(allowances))
    prepared.notes.extend(map(str, allowances))
    return Verification(
        passed=not any(each.problem for each in checks),
        tolerance=max(part.tolerance for part in parts.values()),
        checks=checks,
        divergence=next((part.divergence for part in parts.values() if part.divergence), None),
        quantization_error=max(part.quantization_error or 0.0 for part in parts.values())
        if prepared.quantized
        else None,
        tensors_checked=sum(part.tensors_checked for part in parts.values()),
        allowances=allowances,
        notes=prepared.notes,
    )


def _verify_method(
    prepared: Prepared,
    method: str,
    pte: Bundle,
    tolerance: Allowance | None,
    process: StockProcess,
    progress: Progress,
    emulator: Runner | None,
) -> Verification:
    judge = _Judge(prepared, method, pte, tolerance, progress)
    program, notes, runs = prepared.programs[method], prepared.notes, _eager_runs(prepared, method, judge.allowances)
    trials: list[tuple[_EagerRun, StockProcess | Runner]] = [(run, process) for run in runs]
    checks = [judge.verdict(*trial) for trial in trials]
    if emulator:
        progress(f"Checking on an emulated {emulator.emulated}")
        trials += [(run, emulator) for run in runs]
        checks += [dataclasses.replace(judge.verdict(run, emulator), emulated=emulator.emulated) for run in runs]
    faulty = [trial for trial, each in zip(trials, checks, strict=True) if each.problem and each.noise is None]
    divergence = judge.divergence
    if faulty and not divergence:
        run, runner = faulty[0]
        try:
            if not isinstance(pte.pte, bytes) and judge.passes_afresh(run, runner):
                notes.append(
                    "A fresh lowering of the model passes, so no node is at fault: the file was made from "
                    "other weights, with other options or by another partitioner."
                )
            else:
                divergence = first_divergence(
                    program, run.arguments, judge.allowed, prepared.new_partitioner, runner, progress
                )
        except ToolError as error:
            notes.append(f"The search for the first node that diverges stopped: {error}")
    passed = not any(each.problem for each in checks)
    if not (passed or faulty):
        notes.append("Every layer matches on the same inputs, so rounding explains the difference in the outputs.")
    change = None if runs[0].unquantized is None else compare(runs[0].expected, runs[0].unquantized, 0.0)[0]
    return Verification(
        passed, judge.allowed, checks, divergence, change, judge.tensors_checked, judge.allowances, notes=notes
    )


class _Judge:
    """Judges the runs of one method by their outputs, and those of a quantized one by its layers too."""

    def __init__(
        self, prepared: Prepared, method: str, pte: Bundle, tolerance: Allowance | None, progress: Progress
    ) -> None:
        self._prepared, self._method, self._pte, self._progress = prepared, method, pte, progress
        self._program, self._is_default = prepared.programs[method], tolerance is None
        self.allowed = (tolerance or default_tolerance(self._program, prepared.precision)).limit
        self.allowances: list[Allowance] = []
        self.divergence: Divergence | None = None
        self.tensors_checked = 0

    @functools.cached_property
    def fresh(self) -> Bundle:
        self._progress("Lowering the model afresh")
        return Bundle(self._prepared.fresh())

    @functools.cached_property
    def _twin(self) -> Twin:
        self._progress("Checking layer by layer")
        prepared, tolerance = self._prepared, float_tolerance(self._program, self._prepared.precision).limit
        return Twin(self._program, prepared.models[self._method].arguments, tolerance, prepared.new_partitioner)

    def passes_afresh(self, run: _EagerRun, runner: StockProcess | Runner) -> bool:
        used = list(self.allowances)  # What another file needs is none of this one's.
        outcome, self.allowances = self.verdict(run, runner, self.fresh), used
        return not outcome.problem

    def verdict(self, run: _EagerRun, runner: StockProcess | Runner, pte: Bundle | None = None) -> Check:
        pte = pte or self._pte
        outcome, results = check(runner, pte, run.arguments, run.expected, self.allowed, self._method)
        if self._is_default and self.allowed < outcome.error <= ceilings.MAGNIFIED_ROUNDING:
            allowance = rounding_allowance(jittered(self._program, run.arguments), run.expected)
            if outcome.error <= allowance.limit:
                self.allowances.append(allowance)
                self.allowed, outcome = allowance.limit, dataclasses.replace(outcome, problem="")
        has_layers = run.unquantized is not None and is_quantized(self._program) and math.isfinite(outcome.error)
        if not has_layers or not (self._is_default or outcome.problem):
            return outcome
        try:
            layers = self._twin.check(runner, run.arguments)
        except ToolError as error:
            self.allowances.append(Allowance("layers unchecked", str(error)))
            return outcome
        if layers.problem:
            self.divergence = self.divergence or layers.divergence
            return dataclasses.replace(outcome, problem=layers.problem)
        if not isinstance(pte.pte, bytes) and compare(results, layers.outputs, _SAME)[1]:
            fresh = last_outputs(runner.run(self.fresh, run.arguments, self._method), len(results))
            distance, differs = compare(results, fresh, _SAME)
            if differs and self._is_default and _nodes(pte, self._method) == _nodes(self.fresh, self._method):
                problem = (
                    f"it has the nodes of a fresh lowering, but other numbers: its outputs differ by {distance:.2g}"
                )
                return dataclasses.replace(outcome, problem=problem)
            if differs:
                self.allowances.append(Allowance("layers unchecked", "the file was lowered in another way"))
                return outcome
        self.tensors_checked = len(self._twin.taps)
        if not outcome.problem or compare(results, layers.outputs, max(self.allowed, _SAME))[1]:
            return outcome
        pairs = zip(results, run.unquantized or (), strict=True)
        noise = max(_distance(np.asarray(result), np.asarray(exact)) for result, exact in pairs)
        if self._is_default:
            self.allowances.append(Allowance("drift", "every layer matches, but their roundings add up in the outputs"))
        return dataclasses.replace(outcome, problem="" if self._is_default else outcome.problem, noise=noise)


def _nodes(bundle: Bundle, method: str) -> list[object]:
    """The kind and the types of each node in the delegates."""
    graphs = xnnpack_graphs(read_pte(bundle.pte).methods[method])
    return [(node.op, [graph.values[x].datatype for x in node.inputs]) for graph in graphs for node in graph.nodes]


def _distance(result: np.ndarray, exact: np.ndarray) -> float:
    """By root mean square. All zeros are at 1."""
    return 10 ** (-output_accuracy("", 0, [[result]], [[exact]], has_classes=False).sqnr / 20)


def _eager_runs(prepared: Prepared, method: str, allowances: list[Allowance]) -> list[_EagerRun]:
    """The model's own inputs first, then other sizes if it is dynamic."""
    model = prepared.models[method]

    def run(arguments: list[Any]) -> _EagerRun:
        unquantized = run_eagerly(model.program, arguments) if prepared.quantized else None
        return _EagerRun(arguments, run_eagerly(prepared.programs[method], arguments), unquantized)

    with failing_as("the model fails on its inputs in eager PyTorch"):
        runs = list(map(run, model.samples))
    for arguments in at_other_sizes(model.program, model.arguments):
        try:
            runs.append(run(arguments))
        except Exception as error:
            shapes = ", ".join(str(list(shape)) for shape in shapes_of(arguments))
            allowances.append(Allowance("sizes unchecked", f"eager fails at {shapes} too ({one_line(error)})"))
    return runs
