"""`xnnlower explain`."""

from typing import Unpack

from xnnlower.loading.models import ModelSource
from xnnlower.pipeline.coverage import Explanation
from xnnlower.pipeline.options import ModelOptions, Options
from xnnlower.pipeline.preparing import prepare
from xnnlower.support.arrays import Inputs
from xnnlower.support.report import Progress, no_progress


def explain(
    model: ModelSource, inputs: Inputs = None, *, progress: Progress = no_progress, **given: Unpack[ModelOptions]
) -> Explanation:
    """Lower the model in memory, and report on every operator that stays outside the delegates."""
    prepared = prepare(model, inputs, Options.of(given), progress)
    progress("Lowering")
    return prepared.lowered()[1]
