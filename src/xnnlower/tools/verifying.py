"""`xnnlower verify`."""

import dataclasses
from typing import Unpack

import torch

from xnnlower.judging import ceilings
from xnnlower.judging.ceilings import Allowance
from xnnlower.judging.comparing import default_tolerance
from xnnlower.judging.verdict import Verification, verify_prepared
from xnnlower.loading.models import Model, ModelSource
from xnnlower.loading.programs import is_quantized
from xnnlower.loading.pte_files import DataFiles, Signature, check_weights, listed, passes_state, reading_files
from xnnlower.pipeline.options import ModelOptions, Options
from xnnlower.pipeline.preparing import Prepared, prepare
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.emulator import emulator_for
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, no_progress
from xnnlower.tools.inspecting import Inspection, inspect


def verify(
    model: ModelSource,
    pte: FilePath | None = None,
    inputs: Inputs = None,
    *,
    data: DataFiles = None,
    tolerance: float | None = None,
    progress: Progress = no_progress,
    **given: Unpack[ModelOptions],
) -> Verification:
    """Check `pte` against the model, or else a fresh lowering. A mismatch or a crash is a result, not an error."""
    allowance, datatypes, method = ceilings.asked_for(tolerance), set[str](), given.get("method")
    if pte is not None:
        datatypes = _datatypes(inspect(pte, method=method, data=data))
        with reading_files():
            program = read_pte(pte)
            check_weights(pte, program, [program.methods[method]] if method else program.methods.values(), listed(data))
        given["state"] = given.get("state") or ("passed" if passes_state(program) else None)
    elif data:
        raise ToolError("--data gives the weights of a .pte file, so name that too")
    with StockProcess() as process:
        options = Options.of(given)
        prepared = prepare(model, inputs, options, progress)
        if pte is None:
            progress("Lowering")
        else:
            for name, loaded in prepared.models.items():
                _check_same_inputs(loaded, name, pte)
            allowance = allowance or _tolerance_for(datatypes, prepared)
        bundle = Bundle.of(pte or prepared.fresh(), listed(data))
        emulator = emulator_for(options.target, bundle.pte, prepared.notes, progress)
        report = verify_prepared(prepared, bundle, allowance, process, progress, emulator)
        if not (prepared.quantized and report.passed):
            return report
        from xnnlower.judging.assessing import assess  # Slow to import.

        return dataclasses.replace(report, warnings=assess(prepared, bundle, None, None, progress)[1])


def _datatypes(contents: Inspection) -> set[str]:
    nodes = (node for method in contents.methods for delegate in method.delegates for node in delegate.nodes)
    return {weight.datatype for weight in (*contents.weights, *contents.weights_apart)} | (
        {node.datatype for node in nodes} & {"fp16"}
    )


def _tolerance_for(datatypes: set[str], prepared: Prepared) -> Allowance | None:
    """For a file that is coarser than the model and the options say."""
    programs = prepared.programs.values()
    if any(datatype.startswith("q") for datatype in datatypes) and not any(map(is_quantized, programs)):
        prepared.notes.append(
            "The file is quantized and the model is not, so the error includes that of quantization. "
            "For a closer check, repeat the --quantize or --plan, and the --calibration, that made the file."
        )
        return Allowance("quantized file", "the model is not quantized", ceilings.QUANTIZED_AGAINST_FLOAT)
    if (
        "fp16" in datatypes
        and max(default_tolerance(each, prepared.precision).limit for each in programs)
        < ceilings.BY_DTYPE[torch.float16]
    ):
        prepared.notes.append("The file uses float16 and the model does not, as after --precision fp16.")
        return Allowance("mixed float16", "the file computes in float16", ceilings.MIXED)
    return None


def _check_same_inputs(model: Model, method: str, pte: FilePath) -> None:
    arrays = [argument for argument in model.arguments if hasattr(argument, "shape")]
    with reading_files():
        signature = Signature.of(read_pte(pte), method)
    conversions: list[str] = []
    try:
        signature.arguments(arrays, conversions)
    except ToolError as error:
        raise ToolError(f"{pte} does not take the model's inputs: in the file, {error}") from error
    if conversions or len(signature.names) != len(model.arguments):
        raise ToolError(f"{pte} does not take the model's inputs: their types differ")
