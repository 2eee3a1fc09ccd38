"""`xnnlower bench`: our file beside the stock partitioner's and eager PyTorch."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, Unpack

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner

from xnnlower.judging.comparing import compare
from xnnlower.loading.models import Model, ModelSource
from xnnlower.loading.programs import as_tensors, flat_module, run_eagerly
from xnnlower.loading.sizes import at_other_sizes
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.pipeline.options import ModelOptions, Options
from xnnlower.pipeline.preparing import prepare
from xnnlower.runtime.timing import medians_in_turns, seconds_taken
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.device import connected, raising_faults
from xnnlower.stock.emulator import NOT_A_TIME, emulator_for
from xnnlower.stock.footprint import load_peaks
from xnnlower.stock.process import StockProcess
from xnnlower.stock.runner import Runner
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath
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
    load_peaks: dict[str, int] | None = None  # By loader, "heap" and "mmap": the bytes that loading takes at most.
    instructions: int | None = None  # Of one inference under the emulator, for an Arm target.


@dataclasses.dataclass(frozen=True)
class Benchmark(Report):
    threads: int
    contestants: list[Contestant]
    device: str | None = None  # The phone, if the times are a phone's.
    emulated: str | None = None  # The CPU whose instructions were counted.


def bench(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    tune: bool = False,
    runs: int = 20,
    device: FilePath | None = None,
    serial: str | None = None,
    progress: Progress = no_progress,
    **given: Unpack[ModelOptions],
) -> Benchmark | LlmBenchmark:
    """Time the three in turns. Both files run on ExecuTorch's runtime, and one that fails is reported as failed.

    With `device`, the path of an executor_runner, they run on a phone, without eager. A language model's .pte is
    timed alone, on a prompt and on decoding.
    """
    options = Options.of(given, tune=tune)
    threads = 1 if options.threads is None else options.threads
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".pte"):
        if (
            inputs is not None
            or device
            or options != Options(None, options.method, options.state, threads=options.threads)
        ):
            raise ToolError("a .pte is timed as it is, so only --threads and --runs apply")
        return bench_language_model(model, threads, runs, progress)
    with contextlib.ExitStack() as stack:
        phone = connected(device, serial, stack)
        processes = {name: stack.enter_context(StockProcess(threads)) for name in ("xnnlower", "stock")}
        prepared = prepare(model, inputs, dataclasses.replace(options, tune=tune and (phone or True)), progress)
        if len(prepared.models) > 1 and options.method is None:
            raise ToolError(f"the model has the methods {', '.join(prepared.models)}; choose one with --method")
        (loaded, *_), (program, *_) = prepared.models.values(), prepared.programs.values()
        arguments, notes = loaded.arguments, prepared.notes
        with failing_as("the model fails on its inputs in eager PyTorch"):
            expected = run_eagerly(program, arguments)

        contestants, files = {}, {}
        for name, partitioner in {"xnnlower": prepared.new_partitioner(), "stock": StockPartitioner()}.items():
            progress(f"Lowering with the {name} partitioner")
            with raising_faults(phone):
                try:
                    pte = to_bytes(to_edge(program, partitioner))
                    error, _ = compare(processes[name].run(pte, arguments), expected, math.inf)
                except ToolError as failure:
                    contestants[name] = Contestant(name, failure=str(failure))
                    continue
            lowered, files[name] = read_pte(pte).methods["forward"], pte
            contestants[name] = Contestant(
                name, None, len(pte), len(lowered.delegate_calls), len(lowered.operators), error
            )

        progress(f"Timing {runs} runs of each")
        if phone:
            times = phone.milliseconds(files, arguments, threads, runs) if files else {}
            if at_other_sizes(program, arguments):
                notes.append("The phone ran dynamic inputs at their largest sizes, as executor_runner takes no others.")
        else:
            contestants["eager"] = Contestant("eager")
            times = _times_here({name: processes[name].time_again for name in files}, loaded, threads, runs)
    changes: dict[str, dict[str, Any]] = {name: {"milliseconds": times.get(name)} for name in contestants}

    progress("Measuring memory at load")
    try:
        for name, pte in files.items():
            changes[name]["load_peaks"] = load_peaks(pte)
    except ToolError as failure:
        notes.append(f"Memory at load was not measured: {failure}.")
    emulator = (
        emulator_for(options.target, next(iter(files.values())), notes, progress) if files and not phone else None
    )
    if emulator:
        progress(f"Counting instructions on an emulated {emulator.emulated}")
        notes.append(NOT_A_TIME)
        for name, pte in files.items():
            changes[name] |= _emulated(emulator, pte, arguments, expected)
    if prepared.quantized:
        notes.append("Eager is timed before quantization. Errors are against the quantized model in eager.")
    entries = [dataclasses.replace(entry, **changes[name]) for name, entry in contestants.items()]
    return Benchmark(
        threads, entries, phone.name if phone else None, emulator.emulated if emulator else None, notes=notes
    )


def _times_here(timers: dict[str, Callable[[], float]], model: Model, threads: int, runs: int) -> dict[str, float]:
    eager = functools.partial(flat_module(model.program), *as_tensors(model.program, model.arguments))
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        return medians_in_turns({**timers, "eager": functools.partial(seconds_taken, eager)}, rounds=runs)


def _emulated(emulator: Runner, pte: bytes, arguments: list[Any], expected: list[Any]) -> dict[str, Any]:
    """The first call gives the error, from the model's initial state, and the second the count, without any setup."""
    try:
        outcome = emulator.calls(pte, [arguments, arguments])
    except ToolError as failure:
        return {"failure": f"under the emulator, {failure}"}
    return {"instructions": outcome.instructions[1], "error": compare(outcome.results[0], expected, math.inf)[0]}
