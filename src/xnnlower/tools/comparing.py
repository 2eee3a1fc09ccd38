"""How far a file's results are from eager's, and how far they may be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from xnnlower.backend.calls import tensors_of
from xnnlower.tools.arrays import is_float
from xnnlower.tools.programs import all_nodes, is_quantized
from xnnlower.tools.sizes import shapes_of
from xnnlower.tools.stock_process import RuntimeFailure, StockProcess

_QUANTIZED_TOLERANCE = 5e-2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclasses.dataclass(frozen=True)
class Check:
    """One run of a file."""

    input_shapes: tuple[tuple[int, ...], ...]
    error: float  # That of the worst output. Infinite if the results can't be compared.
    problem: str  # Empty if the run passed.


def default_tolerance(program: ExportedProgram) -> float:
    """That of the coarsest arithmetic in the program."""
    if is_quantized(program):
        return _QUANTIZED_TOLERANCE
    dtypes = {tensor.dtype for node in all_nodes(program.graph_module) for tensor in tensors_of(node)}
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in {torch.float32, *dtypes})


def check(
    process: StockProcess, pte: Any, arguments: Sequence[Any], expected: Sequence[Any], tolerance: float
) -> Check:
    try:
        error, problem = compare(process.run(pte, arguments), expected, tolerance)
    except RuntimeFailure as failure:
        error, problem = math.inf, str(failure)
    return Check(shapes_of(arguments), error, problem)


def compare(results: Sequence[Any], expected: Sequence[Any], tolerance: float) -> tuple[float, str]:
    """The largest error, and what is wrong, if anything."""
    if len(results) < len(expected):
        return math.inf, f"the file gives {len(results)} outputs, and eager {len(expected)}"
    # ExecuTorch puts the inputs that a model writes to before its outputs.
    pairs = zip(results[len(results) - len(expected) :], expected, strict=True)
    worst, problem = 0.0, ""
    for number, (result, wanted) in enumerate(pairs):
        result, wanted = np.asarray(result), np.asarray(wanted)
        if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
            kinds = (f"{array.dtype}{list(array.shape)}" for array in (result, wanted))
            return math.inf, "output {} is {}, and in eager {}".format(number, *kinds)
        error = _error(result, wanted)
        if math.isinf(error):
            return error, f"output {number} has NaN or infinity in other places than in eager"
        if error > max(worst, tolerance):
            problem = f"output {number} is off by {error:.2g}, where {tolerance:.2g} is allowed"
        worst = max(worst, error)
    return worst, problem


def _error(result: np.ndarray, wanted: np.ndarray) -> float:
    """For floats, the largest difference over the largest value. For the others, the share of elements that differ."""
    if not is_float(wanted.dtype) and wanted.dtype.kind != "c":
        return np.count_nonzero(result != wanted) / max(wanted.size, 1)
    wide = np.float64 if is_float(wanted.dtype) else np.complex128
    result, wanted = result.astype(wide), wanted.astype(wide)
    finite = np.isfinite(wanted)
    if not np.isfinite(result[finite]).all() or not np.array_equal(result[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(result[finite] - wanted[finite]).max(initial=0.0)
    return float(difference / np.abs(wanted[finite]).max(initial=1e-6))
