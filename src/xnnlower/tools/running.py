"""`xnnlower run`: runs a .pte on arrays."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from xnnlower import runtime
from xnnlower.loading.pte_files import DataFiles, Signature, check_weights, listed, reading_files
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import shared_state
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress


@dataclasses.dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Run(Report):
    runtime: str  # "xnnlower" or "executorch".
    saved_to: str | None
    outputs: list[Output]
    arrays: dict[str, np.ndarray] = dataclasses.field(repr=False)


def run(
    pte: FilePath,
    inputs: Inputs = (),
    output: FilePath | None = None,
    *,
    threads: int = 1,
    method: str = "forward",
    data: DataFiles = None,
    progress: Progress = no_progress,
) -> Run:
    """Run a method once, and save the results if `output` names a .npz or .npy file.

    A fully delegated file runs on our runtime, without torch. Any other runs on ExecuTorch's.
    """
    data = listed(data)
    if output is not None:
        check_writable(output, [pte, data, inputs])
    notes: list[str] = []
    with reading_files():
        program = read_pte(pte)
        signature = Signature.of(program, method)
        check_weights(pte, program, [signature.method], data)
        arguments = signature.arguments(inputs, notes)
        if shared := shared_state(program):
            notes.append(f"{method} runs alone, so it finds the first values in {', '.join(shared)}.")
        try:
            with runtime.load(pte, threads, method, data) as model:
                engine, results = "xnnlower", model(*arguments)
        except (runtime.NotDelegatedError, runtime.LibraryError) as error:
            cause = error if isinstance(error, runtime.LibraryError) else "the file is not fully delegated"
            progress(f"Running on ExecuTorch's runtime, since {cause}")
            with StockProcess(threads) as process:
                engine, results = "executorch", process.run(Bundle.of(pte, data), arguments, method)
    names = [name or f"output_{number}" for number, name in enumerate(signature.result_names)]
    arrays = {name: np.asarray(result) for name, result in zip(names, results, strict=True) if result is not None}
    if output is not None:
        _save(arrays, output, notes)
    outputs = [Output(name, array.dtype.name, array.shape) for name, array in arrays.items()]
    return Run(engine, None if output is None else os.fspath(output), outputs, arrays, notes=notes)


def _save(arrays: dict[str, np.ndarray], path: FilePath, notes: list[str]) -> None:
    is_single = Path(path).suffix == ".npy"
    if is_single and len(arrays) != 1:
        raise ToolError(f"the model has {len(arrays)} outputs, and a .npy file holds one; name a .npz file")
    saved: dict[str, Any] = dict(arrays)
    for name, array in arrays.items():
        if array.dtype.name == "bfloat16":
            notes.append(f"Saved {name} as float32, since numpy's files have no bfloat16.")
            saved[name] = array.astype(np.float32)
    with replacing(path) as file:
        if is_single:
            np.save(file, *saved.values())
        else:
            np.savez(file, **saved)
