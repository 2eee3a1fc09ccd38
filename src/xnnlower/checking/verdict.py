"""Compares a .pte with eager PyTorch, on ExecuTorch's runtime set up as on a phone."""

import dataclasses
from typing import Any

from xnnlower.checking.building import to_bytes, to_edge
from xnnlower.checking.comparing import Check, check, compare, default_tolerance
from xnnlower.checking.divergence import Divergence, first_divergence
from xnnlower.checking.preparing import Prepared
from xnnlower.checking.sequences import check_sequence
from xnnlower.loading.programs import run_eagerly
from xnnlower.loading.sizes import at_other_sizes, shapes_of
from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.process import StockProcess
from xnnlower.stock.runner import Runner
from xnnlower.support.errors import ToolError, failing_as, one_line
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, Report

QUANTIZED_AGAINST_FLOAT = 0.25
# Noise beyond half the size of the outputs could hide nearly any fault.
_MAX_NOISE = 0.5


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


def verify_prepared(
    prepared: Prepared,
    pte: FilePath | bytes,
    tolerance: float | None,
    process: StockProcess,
    progress: Progress,
    emulator: Runner | None = None,
) -> Verification:
    """`pte` is bytes if it was just lowered, and a path if its origin is unknown."""
    progress("Checking against eager")
    if stock_runtime.core_library() is None:
        prepared.notes.append(
            "This executorch wheel can't turn on the weight cache, so the check is less like a phone."
        )
    parts = {
        name: _verify_method(prepared, name, pte, tolerance, process, progress, emulator) for name in prepared.programs
    }
    checks = [each for part in parts.values() for each in part.checks]
    # Where rounding had to excuse a first call, later ones would tell nothing.
    if not any(each.problem or each.noise is not None for each in checks):
        checks += check_sequence(prepared, pte, {name: part.tolerance for name, part in parts.items()}, process)
    return Verification(
        passed=not any(each.problem for each in checks),
        tolerance=max(part.tolerance for part in parts.values()),
        checks=checks,
        divergence=next((part.divergence for part in parts.values() if part.divergence), None),
        quantization_error=max(part.quantization_error or 0.0 for part in parts.values()) if prepared.scheme else None,
        notes=prepared.notes,
    )


def _verify_method(
    prepared: Prepared,
    method: str,
    pte: FilePath | bytes,
    tolerance: float | None,
    process: StockProcess,
    progress: Progress,
    emulator: Runner | None,
) -> Verification:
    program, notes, new_partitioner = prepared.programs[method], prepared.notes, prepared.new_partitioner
    runs = _eager_runs(prepared, method)
    quantization_error = None
    if runs[0].unquantized is not None:
        quantization_error, _ = compare(runs[0].expected, runs[0].unquantized, 0.0)
    # What int4 changes lies in its weights, which are the same in every run, and so is no noise.
    is_int8 = prepared.scheme in ("static", "dynamic")
    # Two right int8 runs round activations differently, and so are about as far apart as each is from float.
    rounding = 2 * quantization_error if quantization_error and is_int8 else 0.0
    allowed = max(default_tolerance(program, prepared.precision), min(rounding, QUANTIZED_AGAINST_FLOAT))
    max_noise = _MAX_NOISE
    if tolerance is not None:
        allowed, max_noise = tolerance, 0.0

    def judge(file: FilePath | bytes, run: _EagerRun, emulator: Runner | None) -> Check:
        outcome = check(
            emulator or process,
            file,
            run.arguments,
            run.expected,
            allowed,
            run.unquantized if is_int8 else None,
            method,
        )
        is_excused = outcome.noise is not None and outcome.noise < max_noise
        problem = "" if is_excused else outcome.problem
        return dataclasses.replace(outcome, problem=problem, emulated=emulator.emulated if emulator else "")

    def passes_afresh(run: _EagerRun, emulator: Runner | None) -> bool:
        progress("Lowering the model afresh")
        return not judge(to_bytes(to_edge({method: program}, new_partitioner())), run, emulator).problem

    trials: list[tuple[_EagerRun, Runner | None]] = [(run, None) for run in runs]
    checks = [judge(pte, *trial) for trial in trials]
    if emulator:
        progress(f"Checking on an emulated {emulator.emulated}")
        trials += [(run, emulator) for run in runs]
        checks += [judge(pte, run, emulator) for run in runs]
    passed = not any(outcome.problem for outcome in checks)
    faulty = [trial for trial, each in zip(trials, checks, strict=True) if each.problem and each.noise is None]
    divergence = None
    if faulty:
        try:
            if not isinstance(pte, bytes) and passes_afresh(*faulty[0]):
                notes.append(
                    "A fresh lowering of the model passes, so no node is at fault: the file was made from "
                    "other weights, with other options or by another partitioner."
                )
            else:
                run, runner = faulty[0]
                divergence = first_divergence(
                    program, run.arguments, allowed, new_partitioner, runner or process, progress
                )
        except ToolError as error:
            notes.append(f"The search for the first node that diverges stopped: {error}")
        if divergence and rounding > allowed:
            notes.append("Rounding alone can exceed the tolerance in this model, so the fault may lie at a later node.")
    elif not passed:
        notes.append(
            "Quantization alone changes this model's outputs so much that rounding explains the difference. "
            "Try more calibration data or another scheme, or allow the error with --tolerance."
        )
    elif any(outcome.noise is not None for outcome in checks):
        notes.append(
            "Quantization alone changes this model's outputs so much that a small fault would go unseen. "
            "Measure its accuracy before you ship it."
        )
    return Verification(passed, allowed, checks, divergence, quantization_error, notes=notes)


def _eager_runs(prepared: Prepared, method: str) -> list[_EagerRun]:
    """The model's own inputs first, then other sizes if it is dynamic."""
    model = prepared.models[method]

    def run(arguments: list[Any]) -> _EagerRun:
        unquantized = run_eagerly(model.program, arguments) if prepared.scheme else None
        return _EagerRun(arguments, run_eagerly(prepared.programs[method], arguments), unquantized)

    with failing_as("the model fails on its inputs in eager PyTorch"):
        runs = list(map(run, model.samples))
    for arguments in at_other_sizes(model.program, model.arguments):
        try:
            runs.append(run(arguments))
        except Exception as error:
            shapes = ", ".join(str(list(shape)) for shape in shapes_of(arguments))
            prepared.notes.append(f"Skipped the sizes {shapes}, at which eager fails too ({one_line(error)}).")
    return runs
