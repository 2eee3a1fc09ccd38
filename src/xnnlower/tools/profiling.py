"""`xnnlower profile`: time per operator and per module of the user's model."""

import collections
import dataclasses
import json
import os
from collections.abc import Mapping

from xnnlower import runtime
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.loading.pte_files import DataFiles, Signature, check_weights, listed, reading_files
from xnnlower.runtime import OperatorProfile
from xnnlower.runtime.memory import Data
from xnnlower.runtime.model import read_method
from xnnlower.runtime.profiler import profile_model
from xnnlower.runtime.tensors import is_constant, plausible_inputs
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.program import XNNPACK_BACKEND, DelegateCall, KernelCall, Method, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.stock.tracing import Step, trace
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools.llm_timing import profile_language_model
from xnnlower.tools.pages import page

OUTSIDE = "(outside the delegates)"  # In place of a module, which the file does not record for such operators.


@dataclasses.dataclass(frozen=True)
class Total:
    name: str
    milliseconds: float
    operators: int


@dataclasses.dataclass(frozen=True)
class Unscaled(Total):
    """A module's operators of one kind, to which the other threads add little."""

    module: str
    speedup: float  # Over one thread.


@dataclasses.dataclass(frozen=True)
class Profile(Report):
    path: str
    threads: int
    milliseconds: float  # The sum over `operators`.
    operators: list[OperatorProfile]  # In the order they ran.
    kinds: list[Total]  # Slowest first.
    modules: list[Total]  # Slowest first. Each has its own operators, without those of its children.
    unscaled: list[Unscaled] = dataclasses.field(default_factory=list)  # Those that lose most time come first.

    def share(self, milliseconds: float) -> float:
        return milliseconds / self.milliseconds if self.milliseconds else 0.0

    def to_html(self) -> str:
        return page("profile.html", profile=self, title=os.path.basename(self.path))

    def to_trace(self) -> str:
        """Chrome's trace event format, which Perfetto opens: the operators' median times, laid end to end."""
        events, start = [], 0.0
        for row in self.operators:
            duration = 1000 * row.milliseconds
            event = {"name": row.name, "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration}
            events.append({**event, "args": dataclasses.asdict(row)})
            start += duration
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def profile(
    pte: FilePath,
    inputs: Inputs = None,
    *,
    html: FilePath | None = None,
    trace: FilePath | None = None,
    threads: int = 1,
    runs: int = 10,
    method: str = "forward",
    data: DataFiles = None,
    phase: str | None = None,
    progress: Progress = no_progress,
) -> Profile:
    """Time each operator. Without `inputs`, random ones are made at the file's sizes."""
    data = listed(data)
    pages = [(path, render) for path, render in ((html, Profile.to_html), (trace, Profile.to_trace)) if path]
    for path, _ in pages:
        check_writable(path, [pte, data, inputs])
    notes: list[str] = []
    with reading_files():
        model = LanguageModel.of(read_pte(pte)) if method == "forward" and inputs is None and not data else None
        if phase and not model:
            raise ToolError("--phase is for a language model's file, without --inputs, --method or --data")

        def timed(count: int, notes: list[str]) -> list[OperatorProfile]:
            if not model:
                return _profile_method(pte, inputs, method, listed(data), count, runs, notes, progress)
            progress(f"Timing {runs} runs")
            return profile_language_model(pte, model, phase or "decode", count, runs, notes)

        operators = timed(threads, notes)
        unscaled = _unscaled(operators, timed(1, []), threads) if threads > 1 else []
    has_sources = any(row.op for row in operators)
    if not has_sources:
        notes.append("The file does not record modules or source lines. Those that xnnlower writes do.")
    report = Profile(
        path=os.fspath(pte),
        threads=threads,
        milliseconds=sum(row.milliseconds for row in operators),
        operators=operators,
        kinds=_totals([(row.name, row) for row in operators]),
        modules=_totals([(row.module or "(top level)", row) for row in operators if has_sources]),
        unscaled=unscaled,
        notes=notes,
    )
    for path, render in pages:
        with replacing(path) as file:
            file.write(render(report).encode(errors="replace"))
    return report


def _profile_method(
    pte: FilePath,
    inputs: Inputs,
    method: str,
    data: list[FilePath],
    threads: int,
    runs: int,
    notes: list[str],
    progress: Progress,
) -> list[OperatorProfile]:
    program = read_pte(pte)
    signature = Signature.of(program, method)
    check_weights(pte, program, [signature.method], data)
    arguments = (
        plausible_inputs(signature.method.input_values) if inputs is None else signature.arguments(inputs, notes)
    )
    progress(f"Timing {runs} runs")
    try:
        operators = runtime.profile(pte, arguments, threads, runs, method, data)
    except runtime.NotDelegatedError:
        progress("Tracing the method on ExecuTorch's runtime, since it is not fully delegated")
        with StockProcess(threads) as process:
            steps = process.call("apply", trace, *process.paths_of(Bundle.of(pte, data)), method, arguments, runs)
        operators = _profile_steps(*read_method(pte, method, data), steps, threads, runs)
        outside = sum(row.milliseconds for row in operators if row.module == OUTSIDE)
        whole = sum(step.milliseconds for step in steps.values())
        notes.append(
            f"The file is not fully delegated. On ExecuTorch's runtime the method takes {whole:.3f} ms, "
            f"of which {outside:.3f} ms are outside the delegates."
        )
    return operators


def _profile_steps(
    method: Method, named_data: Mapping[str, Data], steps: Mapping[int, Step], threads: int, runs: int
) -> list[OperatorProfile]:
    """A row for each operator outside, and the rows of each delegate, on the tensors that reached it."""
    rows = []
    for position, step in steps.items():
        call = method.instructions[position]
        # The runtime stops logging at a complex tensor, and a delegate is then one row.
        if isinstance(call, DelegateCall) and call.delegate.backend == XNNPACK_BACKEND and step.tensors:
            tensors = [index for index in call.arguments if isinstance(method.values[index], Tensor)]
            arrays = dict(zip(tensors, step.tensors, strict=True))
            reads = dict.fromkeys(call.arguments[place] for place in read_blob(call.delegate.blob).inputs)
            inputs = tuple(i for i in reads if isinstance(value := method.values[i], Tensor) and not is_constant(value))
            alone = dataclasses.replace(method, inputs=inputs, outputs=(), instructions=(call,))
            with runtime.Model(alone, named_data, threads, profile=True) as model:
                rows += profile_model(model, [arrays[index] for index in inputs], runs)
        elif isinstance(call, KernelCall | DelegateCall):
            name = call.operator if isinstance(call, KernelCall) else call.delegate.backend
            shapes = tuple(tensor.shape for tensor in step.tensors)
            rows.append(OperatorProfile(name, step.milliseconds, (), shapes, 0, 0.0, "", OUTSIDE, ""))
    return rows


def _unscaled(together: list[OperatorProfile], alone: list[OperatorProfile], threads: int) -> list[Unscaled]:
    """Those that gain under half of what the threads could give."""
    times: dict[tuple[str, str], tuple[list[float], list[float]]] = collections.defaultdict(lambda: ([], []))
    for side, rows in enumerate((together, alone)):
        for row in rows:
            times[row.name, row.module][side].append(row.milliseconds)
    groups = [
        Unscaled(name, sum(many), len(many), module, sum(one) / sum(many))
        for (name, module), (many, one) in times.items()
        if sum(many) and 0 < sum(one) < sum(many) * (1 + threads) / 2
    ]
    return sorted(groups, key=lambda group: -group.milliseconds * (1 - group.speedup / threads))


def _totals(rows: list[tuple[str, OperatorProfile]]) -> list[Total]:
    groups = collections.defaultdict(list)
    for name, row in rows:
        groups[name].append(row.milliseconds)
    totals = [Total(name, sum(times), len(times)) for name, times in groups.items()]
    return sorted(totals, key=lambda total: -total.milliseconds)
