"""`xnnlower explain`."""

from typing import Any

from xnnlower.checking.building import partitioners, prepare
from xnnlower.checking.coverage import Explanation, lower_and_explain
from xnnlower.loading.models import ModelSource
from xnnlower.support.arrays import Inputs
from xnnlower.support.report import Progress, no_progress


def explain(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    target: str = "any",
    runtime: str | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    progress: Progress = no_progress,
) -> Explanation:
    """Lower the model in memory, and report on every operator that stays outside the delegates."""
    new_partitioner = partitioners(target=target, runtime=runtime)
    prepared = prepare(model, inputs, quantize, calibration, progress)
    progress("Lowering")
    return lower_and_explain(prepared, new_partitioner())[1]
