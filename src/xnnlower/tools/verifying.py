"""`xnnlower verify`."""

from typing import Any

from xnnlower.checking.building import Prepared, partitioners, prepare, to_bytes, to_edge
from xnnlower.checking.verdict import QUANTIZED_AGAINST_FLOAT, Verification, verify_prepared
from xnnlower.loading.models import ModelSource
from xnnlower.loading.programs import is_quantized
from xnnlower.loading.pte_files import Signature, reading_files
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, no_progress
from xnnlower.tools.inspecting import inspect


def verify(
    model: ModelSource,
    pte: FilePath | None = None,
    inputs: Inputs = None,
    *,
    target: str = "any",
    runtime: str | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    tolerance: float | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """Check `pte` against the model, or else a fresh lowering. A mismatch or a crash is a result, not an error."""
    new_partitioner = partitioners(target=target, runtime=runtime)
    has_quantized_weights = pte is not None and any(weight.datatype.startswith("q") for weight in inspect(pte).weights)
    with StockProcess() as process:
        prepared = prepare(model, inputs, quantize, calibration, progress)
        if pte is None:
            progress("Lowering")
            lowered = to_bytes(to_edge(prepared.program, new_partitioner()))
            return verify_prepared(prepared, lowered, tolerance, new_partitioner, process, progress)
        _check_same_inputs(prepared, pte)
        if has_quantized_weights and not is_quantized(prepared.program) and tolerance is None:
            tolerance = QUANTIZED_AGAINST_FLOAT
            prepared.notes.append(
                "The file is quantized and the model is not, so the error includes that of quantization. "
                "For a closer check, repeat the --quantize and --calibration that made the file."
            )
        return verify_prepared(prepared, pte, tolerance, new_partitioner, process, progress)


def _check_same_inputs(prepared: Prepared, pte: FilePath) -> None:
    arrays = [argument for argument in prepared.model.arguments if hasattr(argument, "shape")]
    with reading_files():
        signature = Signature.of(read_pte(pte), "forward")
    conversions: list[str] = []
    try:
        signature.arguments(arrays, conversions)
    except ToolError as error:
        raise ToolError(f"{pte} does not take the model's inputs: in the file, {error}") from error
    if conversions or len(signature.names) != len(prepared.model.arguments):
        raise ToolError(f"{pte} does not take the model's inputs: their types differ")
