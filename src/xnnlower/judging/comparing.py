"""How far a file's results are from eager's, and how far they may be."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import tensors_of
from xnnlower.judging import ceilings
from xnnlower.judging.ceilings import Allowance
from xnnlower.loading.programs import is_quantized, last_outputs
from xnnlower.loading.sizes import shapes_of
from xnnlower.runtime.accuracy import relative_error
from xnnlower.stock.bundle import Runnable
from xnnlower.stock.process import RuntimeFailure, StockProcess
from xnnlower.stock.runner import Runner


@dataclasses.dataclass(frozen=True)
class Check:
    """One run of a file."""

    input_shapes: tuple[tuple[int, ...], ...]
    error: float  # That of the worst output. Infinite if the results can't be compared.
    problem: str  # Empty if the run passed.
    # For an error over the tolerance in a file whose layers all match: its distance from the float model.
    noise: float | None = None
    emulated: str = ""  # QEMU's name for the CPU, if it was not this machine's.
    method: str = "forward"
    call: int = 0  # Its number in a series of calls that checks state. 0 is a call on a fresh load.


def default_tolerance(program: ExportedProgram, precision: str = "fp32") -> Allowance:
    """That of the coarsest arithmetic in the program."""
    if is_quantized(program):
        return Allowance("quantized", "a quantized value may round the other way than in eager", ceilings.QUANTIZED)
    return float_tolerance(program, precision)


def float_tolerance(program: ExportedProgram, precision: str) -> Allowance:
    dtypes = {tensor.dtype for node in all_nodes(program.graph_module) for tensor in tensors_of(node)}
    limits = {
        str(dtype).removeprefix("torch."): ceilings.BY_DTYPE[dtype] for dtype in dtypes & ceilings.BY_DTYPE.keys()
    }
    limits |= {"float32": ceilings.PLAIN} | ({"mixed float16": ceilings.MIXED} if precision == "fp16" else {})
    name = max(limits, key=limits.__getitem__)
    return Allowance(name, f"the model computes in {name}", limits[name])


def check(
    process: StockProcess | Runner,
    pte: Runnable,
    arguments: Sequence[Any],
    expected: Sequence[Any],
    tolerance: float,
    method: str = "forward",
) -> tuple[Check, Sequence[Any]]:
    """Also returns the file's outputs."""
    try:
        results = process.run(pte, arguments, method)
    except RuntimeFailure as failure:
        return Check(shapes_of(arguments), math.inf, str(failure), method=method), ()
    outcome = Check(shapes_of(arguments), *compare(results, expected, tolerance), method=method)
    return outcome, last_outputs(results, len(expected))


def compare(results: Sequence[Any], expected: Sequence[Any], tolerance: float) -> tuple[float, str]:
    """The largest error, and what is wrong, if anything."""
    if len(results) < len(expected):
        return math.inf, f"the file gives {len(results)} outputs, and eager {len(expected)}"
    pairs = zip(last_outputs(results, len(expected)), expected, strict=True)
    worst, problem = 0.0, ""
    for number, (result, wanted) in enumerate(pairs):
        result, wanted = np.asarray(result), np.asarray(wanted)
        if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
            kinds = (f"{array.dtype}{list(array.shape)}" for array in (result, wanted))
            return math.inf, "output {} is {}, and in eager {}".format(number, *kinds)
        error = relative_error(result, wanted)
        if math.isinf(error):
            return error, f"output {number} has NaN or infinity in other places than in eager"
        if error > max(worst, tolerance):
            problem = f"output {number} is off by {error:.2g}, where {tolerance:.2g} is allowed"
        worst = max(worst, error)
    return worst, problem
