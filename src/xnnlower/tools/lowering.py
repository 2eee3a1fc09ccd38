"""`xnnlower lower`: from a model to a checked .pte file."""

import contextlib
import dataclasses
import os
from typing import Any

from xnnlower.checking.building import partitioners, prepare
from xnnlower.checking.coverage import Explanation, lower_and_explain
from xnnlower.checking.verdict import Verification, verify_prepared
from xnnlower.loading.models import ModelSource
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import CheckFailed
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress


@dataclasses.dataclass(frozen=True)
class Lowering(Report):
    path: str
    bytes: int
    quantize: str | None
    explanation: Explanation
    verification: Verification | None


def lower(
    model: ModelSource,
    output: FilePath,
    inputs: Inputs = None,
    *,
    target: str = "any",
    runtime: str | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    tune: bool = False,
    threads: int = 1,
    check: bool = True,
    tolerance: float | None = None,
    progress: Progress = no_progress,
) -> Lowering:
    """Lower the model, check the result against eager, and only then replace `output`."""
    check_writable(output, [model, inputs, calibration])
    new_partitioner = partitioners(target=target, runtime=runtime, tune=tune, threads=threads, progress=progress)
    verification = None
    with StockProcess() if check else contextlib.nullcontext() as process:
        prepared = prepare(model, inputs, quantize, calibration, progress)
        progress("Lowering and tuning" if tune else "Lowering")
        pte, explanation = lower_and_explain(prepared, new_partitioner())
        if pte is None or (check and explanation.missing_kernels):
            missing = ", ".join(explanation.missing_kernels)
            raise CheckFailed(f"{output} was not written: the runtime has no kernel for {missing}", explanation)
        if process:
            verification = verify_prepared(prepared, pte, tolerance, new_partitioner, process, progress)
    if verification and not verification.passed:
        problem = next(outcome.problem for outcome in verification.checks if outcome.problem)
        raise CheckFailed(f"{output} was not written: {problem}", verification)
    with replacing(output) as file:
        file.write(pte)
    return Lowering(os.fspath(output), len(pte), quantize, explanation, verification, notes=prepared.notes)
