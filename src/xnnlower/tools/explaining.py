"""`xnnlower explain`."""

from collections.abc import Sequence
from typing import Any

from xnnlower.checking.coverage import Explanation, lower_and_explain
from xnnlower.checking.preparing import prepare
from xnnlower.loading.models import ModelSource
from xnnlower.support.arrays import Inputs
from xnnlower.support.report import Progress, no_progress


def explain(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    method: str | None = None,
    target: str = "any",
    runtime: str | None = None,
    precision: str = "fp32",
    keep_float32: Sequence[str] = (),
    quantize: str | None = None,
    calibration: Any = None,
    progress: Progress = no_progress,
) -> Explanation:
    """Lower the model in memory, and report on every operator that stays outside the delegates."""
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
    )
    progress("Lowering")
    return lower_and_explain(prepared)[1]
