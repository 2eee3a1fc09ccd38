"""`xnnlower bench`: our file beside the stock partitioner's and eager PyTorch."""

import contextlib
import dataclasses
import functools
import math
import os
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
from xnnlower.tools.llm_timing import LlmBenchmark, bench_language_model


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
    runtime: str | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    tune: bool = False,
    threads: int = 1,
    runs: int = 20,
    progress: Progress = no_progress,
) -> Benchmark | LlmBenchmark:
    """Time the three in turns. Both files run on ExecuTorch's runtime, and one that fails is reported as failed.

    A language model's .pte is timed alone, on a prompt and on decoding.
    """
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".pte"):
        if inputs is not None or quantize or calibration is not None or tune or runtime or target != "any":
            raise ToolError("a .pte is timed as it is, so only --threads and --runs apply")
        return bench_language_model(model, threads, runs, progress)
    ours = partitioners(target=target, runtime=runtime, tune=tune, threads=threads, progress=progress)()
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
