"""`xnnlower bench`: our file beside the stock partitioner's and eager PyTorch."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner

from xnnlower.checking.building import partitioners, prepare, to_bytes, to_edge
from xnnlower.checking.comparing import compare
from xnnlower.loading.models import ModelSource
from xnnlower.loading.programs import as_tensors, flat_module, run_eagerly
from xnnlower.runtime.timing import medians_in_turns, seconds_taken
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.report import Progress, Report, no_progress


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str  # "xnnlower", "stock" or "eager".
    milliseconds: float | None = None  # The median. None if it failed.
    bytes: int | None = None
    delegates: int | None = None
    operators_outside: int | None = None
    error: float | None = None  # Against eager, as `verify` measures it.
    failure: str = ""


@dataclasses.dataclass(frozen=True)
class Benchmark(Report):
    threads: int
    contestants: list[Contestant]


def bench(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    target: str = "any",
    quantize: str | None = None,
    calibration: Any = None,
    tune: bool = False,
    threads: int = 1,
    runs: int = 20,
    progress: Progress = no_progress,
) -> Benchmark:
    """Time the three in turns. Both files run on ExecuTorch's runtime, and one that fails is reported as failed."""
    ours = partitioners(target=target, tune=tune, threads=threads, progress=progress)()
    rivals = {"xnnlower": ours, "stock": StockPartitioner()}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(StockProcess(threads)) for name in rivals}
        prepared = prepare(model, inputs, quantize, calibration, progress)
        original, arguments = prepared.model.program, prepared.model.arguments
        with failing_as("the model fails on its inputs in eager PyTorch"):
            expected = run_eagerly(prepared.program, arguments)

        contestants = []
        timers: dict[str, Callable[[], float]] = {}
        for name, partitioner in rivals.items():
            progress(f"Lowering with the {name} partitioner")
            try:
                pte = to_bytes(to_edge(prepared.program, partitioner))
                error, _ = compare(processes[name].run(pte, arguments), expected, math.inf)
            except ToolError as failure:
                contestants.append(Contestant(name, failure=str(failure)))
                continue
            method = read_pte(pte).methods["forward"]
            contestants.append(
                Contestant(name, None, len(pte), len(method.delegate_calls), len(method.operators), error)
            )
            timers[name] = processes[name].time_again

        contestants.append(Contestant("eager"))
        eager = functools.partial(flat_module(original), *as_tensors(original, arguments))
        timers["eager"] = functools.partial(seconds_taken, eager)
        progress(f"Timing {runs} runs of each")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        with torch.no_grad():
            times = medians_in_turns(timers, rounds=runs)
    if quantize:
        prepared.notes.append("Eager is timed before quantization. Errors are against the quantized model in eager.")
    timed = [dataclasses.replace(entry, milliseconds=times.get(entry.name)) for entry in contestants]
    return Benchmark(threads, timed, notes=prepared.notes)
