"""`xnnlower explain`."""

from collections.abc import Sequence
from typing import Any, Unpack

from xnnlower.checking.coverage import Explanation
from xnnlower.checking.preparing import prepare
from xnnlower.loading.models import ModelSource
from xnnlower.quantization.schemes import QuantizationOptions
from xnnlower.support.arrays import Inputs
from xnnlower.support.report import Progress, no_progress


def explain(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    method: str | None = None,
    state: str = "shared",
    target: str = "any",
    runtime: str | None = None,
    precision: str = "fp32",
    keep_float32: Sequence[str] = (),
    quantize: str | None = None,
    calibration: Any = None,
    progress: Progress = no_progress,
    **quantization: Unpack[QuantizationOptions],
) -> Explanation:
    """Lower the model in memory, and report on every operator that stays outside the delegates."""
    prepared = prepare(
        model,
        inputs,
        method,
        quantize,
        calibration,
        progress,
        quantization,
        state,
        target=target,
        runtime=runtime,
        precision=precision,
        keep_float32=keep_float32,
    )
    progress("Lowering")
    return prepared.lowered()[1]
