"""`xnnlower lower`: from a model to a checked .pte file."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from xnnlower.checking.coverage import Explanation, lower_and_explain
from xnnlower.checking.preparing import prepare
from xnnlower.checking.verdict import Verification, verify_prepared
from xnnlower.loading.models import ModelSource
from xnnlower.stock.device import connected, raising_faults
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import CheckFailed, ToolError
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
    method: str | None = None,
    target: str = "any",
    runtime: str | None = None,
    precision: str = "fp32",
    keep_float32: Sequence[str] = (),
    quantize: str | None = None,
    calibration: Any = None,
    tune: bool = False,
    threads: int = 1,
    device: FilePath | None = None,
    serial: str | None = None,
    check: bool = True,
    tolerance: float | None = None,
    progress: Progress = no_progress,
) -> Lowering:
    """Lower the model, check the result against eager, and only then replace `output`."""
    check_writable(output, [model, inputs, calibration, device])
    if device is not None and not tune:
        raise ToolError("--device times the candidates of --tune, so it needs --tune")
    verification = None
    with contextlib.ExitStack() as stack:
        phone = connected(device, serial, stack)
        process = stack.enter_context(StockProcess()) if check else None
        prepared = prepare(
            model,
            inputs,
            method,
            quantize,
            calibration,
            progress,
            target=target,
            runtime=runtime,
            precision=precision,
            keep_float32=keep_float32,
            tune=phone or tune,
            threads=threads,
        )
        progress("Lowering and tuning" if tune else "Lowering")
        with raising_faults(phone):
            pte, explanation = lower_and_explain(prepared)
        if pte is None or (check and explanation.missing_kernels):
            missing = ", ".join(explanation.missing_kernels)
            raise CheckFailed(f"{output} was not written: the runtime has no kernel for {missing}", explanation)
        if process:
            verification = verify_prepared(prepared, pte, tolerance, process, progress)
    if verification and not verification.passed:
        problem = next(outcome.problem for outcome in verification.checks if outcome.problem)
        raise CheckFailed(f"{output} was not written: {problem}", verification)
    with replacing(output) as file:
        file.write(pte)
    return Lowering(os.fspath(output), len(pte), quantize, explanation, verification, notes=prepared.notes)
