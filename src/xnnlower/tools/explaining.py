"""`xnnlower explain`."""

from collections.abc import Sequence
from typing import Any, Unpack

from xnnlower.loading.models import ModelSource
from xnnlower.pipeline.coverage import Explanation
from xnnlower.pipeline.options import Options
from xnnlower.pipeline.preparing import prepare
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
    options = Options(method, state, target, runtime, precision, keep_float32, quantize, calibration, quantization)
    prepared = prepare(model, inputs, options, progress)
    progress("Lowering")
    return prepared.lowered()[1]
