"""`xnnlower lower`: from a model to a checked .pte file."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from xnnlower.checking.coverage import Explanation
from xnnlower.checking.preparing import prepare
from xnnlower.checking.verdict import Verification, verify_prepared
from xnnlower.loading.models import ModelSource
from xnnlower.quantization.schemes import QuantizationOptions, request_of
from xnnlower.stock.device import connected, raising_faults
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import CheckFailed, ToolError
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools.pages import page

if TYPE_CHECKING:
    from xnnlower.checking.assessing import Accuracy


@dataclasses.dataclass(frozen=True)
class Lowering(Report):
    path: str
    bytes: int
    quantize: str | None
    explanation: Explanation
    verification: Verification | None
    accuracy: "Accuracy | None" = None  # If anything was quantized.

    def to_html(self) -> str:
        """The report on quantization."""
        return page("accuracy.html", report=self, title=os.path.basename(self.path))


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
    save_plan: FilePath | None = None,
    html: FilePath | None = None,
    progress: Progress = no_progress,
    **quantization: Unpack[QuantizationOptions],
) -> Lowering:
    """Lower the model, check the result against eager, and only then replace `output`."""
    written = [path for path in (output, save_plan, html) if path is not None]
    for number, path in enumerate(written):
        # A plan that was read may be saved in its own place.
        plan = None if path is save_plan else quantization.get("plan")
        check_writable(path, [model, inputs, calibration, device, plan])
        if any(os.path.realpath(path) == os.path.realpath(other) for other in written[:number]):
            raise ToolError(f"can't write {path}: it is named for two outputs")
    if written[1:] and not request_of(quantize, **quantization):
        raise ToolError("--save-plan and --html report on quantization, so they need --quantize or --plan")
    if device is not None and not tune:
        raise ToolError("--device times the candidates of --tune, so it needs --tune")
    verification = accuracy = None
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
            quantization,
            target=target,
            runtime=runtime,
            precision=precision,
            keep_float32=keep_float32,
            tune=phone or tune,
            threads=threads,
        )
        progress("Lowering and tuning" if tune else "Lowering")
        with raising_faults(phone):
            pte, explanation = prepared.lowered()
        if pte is None or (check and explanation.missing_kernels):
            missing = ", ".join(explanation.missing_kernels)
            raise CheckFailed(f"{output} was not written: the runtime has no kernel for {missing}", explanation)
        if process:
            verification = verify_prepared(prepared, pte, tolerance, process, progress)
        if verification and not verification.passed:
            problem = next(outcome.problem for outcome in verification.checks if outcome.problem)
            raise CheckFailed(f"{output} was not written: {problem}", verification)
        if prepared.quantized:
            from xnnlower.checking.assessing import assess  # Slow to import.

            accuracy = assess(prepared.quantized, pte, explanation, process, progress)
    report = Lowering(os.fspath(output), len(pte), quantize, explanation, verification, accuracy, notes=prepared.notes)
    with replacing(output) as file:
        file.write(pte)
    if accuracy and save_plan is not None:
        with replacing(save_plan) as file:
            file.write(json.dumps(accuracy.plan, indent=2).encode() + b"\n")
    if html is not None:
        with replacing(html) as file:
            file.write(report.to_html().encode(errors="replace"))
    return report
