"""Each report as lines and tables for a person to read."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import RenderableType
from rich.filesize import decimal as file_size
from rich.table import Table

from xnnlower.cli.terminal import text
from xnnlower.serialization.requirements import sharing_advice

if TYPE_CHECKING:  # Importing the reports would import torch.
    from xnnlower.judging.assessing import Accuracy
    from xnnlower.judging.comparing import Check
    from xnnlower.judging.verdict import Verification
    from xnnlower.pipeline.coverage import Explanation, RefusalGroup
    from xnnlower.serialization.memory import Memory
    from xnnlower.serialization.requirements import Requirements
    from xnnlower.support.report import Report
    from xnnlower.tools.benchmarking import Benchmark, Contestant
    from xnnlower.tools.inspecting import Argument, Inspection, MethodContents
    from xnnlower.tools.llm_timing import LlmBenchmark
    from xnnlower.tools.lowering import Lowering
    from xnnlower.tools.profiling import Profile
    from xnnlower.tools.running import Run

Parts = Iterator[RenderableType]

_ROWS = 12
_NOTABLE_SHARE = 0.01
_NUMERIC_COLUMNS = {"#", "ms", "Share", "GFLOP/s", "Count", "Size", "Delegates", "Outside", "Error", "Time"}
_NUMERIC_COLUMNS |= {
    "Instructions",
    "Load, heap",
    "Load, mmap",
    "SQNR",
    "Worst SQNR",
    "Cosine",
    "Worst cosine",
    "Top-1",
    "Alone",
    "Over 1 thread",
}


def render(report: Report, every_row: bool) -> Parts:
    limit = None if every_row else _ROWS
    renderers: dict[str, Callable[[Any], Parts]] = {
        "Lowering": lambda lowering: _lowering(lowering, limit),
        "Explanation": lambda explanation: _explanation(explanation, every_row),
        "Verification": _verification,
        "Benchmark": _benchmark,
        "LlmBenchmark": _llm_benchmark,
        "Report": lambda report: iter(()),
        "Profile": lambda profile: _profile(profile, limit),
        "Inspection": lambda inspection: _inspection(inspection, limit),
        "Run": _run,
    }
    return renderers[type(report).__name__](report)


def _lowering(report: Lowering, limit: int | None) -> Parts:
    precision = {None: "", "auto": "", "int4": ", int4"}.get(report.quantize, f", {report.quantize} int8")
    yield text(f"Wrote {report.path} ({file_size(report.bytes)}{precision})", "bold")
    for path, size in report.data.items():
        yield text(f"Wrote {path} ({file_size(size)})", "bold")
    yield text(_coverage(report.explanation))
    if outside := report.explanation.operators - report.explanation.delegated_operators:
        yield text(f"Outside the delegates: {counted(outside, 'operator')}. `xnnlower explain` says why.")
    yield from _missing_kernels(report.explanation)
    yield from requirements(report.explanation.requirements)
    yield from _memory(report.explanation.memory)
    if report.verification is None:
        yield text("Not checked against eager.", "yellow")
    else:
        yield from _verdict(report.verification, tells_change=report.accuracy is None)
    if report.accuracy:
        yield from _accuracy(report.accuracy, limit)


def _accuracy(report: Accuracy, limit: int | None) -> Parts:
    def number(value: float | None, pattern: str) -> str | None:
        return None if value is None else format(value, pattern)

    def name(method: str, name: object) -> str:
        return f"{method}: {name}" if len(report.plan["methods"]) > 1 else str(name)

    counts = collections.Counter(layer.precision for layer in report.layers if layer.kind != "operator")
    yield text(f"Layers: {', '.join(f'{count} {precision}' for precision, count in counts.most_common())}.")
    if report.outputs:
        columns: dict[str, Callable[[Any], object]] = {
            "Output": lambda output: name(output.method, output.output),
            "SQNR": lambda output: f"{output.sqnr:.1f} dB",
            "Worst SQNR": lambda output: f"{output.worst_sqnr:.1f} dB",
            "Cosine": lambda output: number(output.cosine, ".4f"),
            "Worst cosine": lambda output: number(output.worst_cosine, ".4f"),
            "Top-1": lambda output: number(output.top1, ".0%"),
        }
        yield ""
        yield text(f"Against the float model, on {counted(report.samples, f'{report.origin} sample')}", "bold")
        yield from _filled_columns(columns, report.outputs)
    for method, score in report.metric.items():
        yield text(f"The metric of {method} is {score:.4g}.")
    lossy = [layer for layer in report.layers if layer.share]
    rows = [(name(x.method, x.name), x.precision, f"{x.share:.0%}", f"{x.sqnr:.1f} dB") for x in lossy]
    yield from table("The layers that lose most", ("Layer", "Precision", "Share", "Alone"), rows, limit and limit // 2)
    refused = [(name(layer.method, layer.name), layer.asked, layer.reason) for layer in report.layers if layer.reason]
    yield from table("Layers that stay in float", ("Layer", "Asked", "Reason"), refused, limit)


def _coverage(report: Explanation) -> str:
    operators = f"{report.delegated_operators} of {counted(report.operators, 'operator')}"
    shares = _share(report.delegated_operators, report.operators), _share(report.delegated_flops, report.flops)
    return f"{counted(report.delegates, 'delegate')} with {operators} ({shares[0]}) and {shares[1]} of the FLOPs."


def _explanation(report: Explanation, every_row: bool) -> Parts:
    yield text(_coverage(report), "bold")
    if report.fully_delegated:
        yield text("Everything is delegated.", "green")
    yield from requirements(report.requirements)
    minor: collections.Counter[str] = collections.Counter()
    for group in report.refusals:
        if every_row or not group.has_kernel or group.time_share >= _NOTABLE_SHARE:
            yield ""
            yield from _refusal_group(group)
        else:
            minor[group.op.split(".")[-2] if "." in group.op else group.op] += len(group.nodes)
    if minor:
        names = ", ".join(f"{count} {name}" for name, count in minor.most_common())
        yield ""
        yield text(f"Outside, but too small to cost time: {names}. --all says why.", "dim")
    if report.missing_kernels:
        yield ""
        yield from _missing_kernels(report)


def _refusal_group(group: RefusalGroup) -> Parts:
    yield text(f"{group.op} ({counted(len(group.nodes), 'node')}): {group.reason}", "bold")
    places = collections.defaultdict(list)
    for node in group.nodes:
        places[node.source or f"node {node.node}", node.code].append(node.module)
    for (source, code), modules in places.items():
        others = f" and {len(set(modules)) - 1} more" if len(set(modules)) > 1 else ""
        yield text(f"  {source}" + (f" in {modules[0]}{others}" if modules[0] else ""), "cyan")
        if code:
            yield text(f"    {code}")
    if group.advice and not (group.advice.startswith("Nothing") and group.time_share >= _NOTABLE_SHARE):
        yield text(f"  What to change: {group.advice}")
    if group.has_kernel:
        yield text(f"  It runs on ExecuTorch's own kernel, for roughly {group.time_share:.0%} of the time.", "dim")
    else:
        yield text("  It has no kernel in the runtime, so the file will not load.", "bold red")


def _missing_kernels(report: Explanation) -> Parts:
    if report.missing_kernels:
        kernels = ", ".join(report.missing_kernels)
        yield text(f"Loading will fail with error 0x14, unless the app brings its own {kernels}.", "bold red")


def requirements(needs: Requirements | None) -> Parts:
    if needs:
        reason = f", for {needs.runtime_reason}" if needs.runtime_reason else ""
        if needs.runtime_without_float16 != needs.runtime:
            reason += f"; {needs.runtime_without_float16} on CPUs without float16 arithmetic"
        yield text(f"The delegates need ExecuTorch {needs.runtime} or later{reason}.")
        yield text(f"Link on Android: {', '.join(needs.android)}. On iOS: {', '.join(needs.ios)}.")
        if needs.other_backends:
            yield text(f"The app must also have the backends {', '.join(needs.other_backends)}.")
        if needs.own_kernels:
            yield text(f"The app must bring its own kernels for {', '.join(needs.own_kernels)}.")
        if needs.arm_cpu != "armv8":
            yield text(f"On Arm, the kernels for language models need {needs.arm_cpu} with dot products.")
        if needs.data_bytes:
            yield text("Weights are missing from the .pte: the app must load them from a .ptd file.")


def _memory(memory: Memory | None) -> Parts:
    if memory:
        parts = f"{file_size(memory.weights)} of weights and {file_size(memory.activations)} of activations"
        yield text(f"Peak memory when it runs: about {file_size(memory.total)}, with {parts}.")


def _verification(report: Verification) -> Parts:
    columns: dict[str, Callable[[Check], object]] = {
        "Method": lambda check: check.method if any(each.method != "forward" for each in report.checks) else None,
        "Call": lambda check: check.call or None,
        "Emulated": lambda check: check.emulated or None,
        "Inputs": lambda check: _shapes(check.input_shapes),
        "Error": lambda check: _error(check.error),
        "Result": lambda check: check.problem or "ok",
    }
    yield from _filled_columns(columns, report.checks)
    yield from _verdict(report)
    if node := report.divergence:
        module = f" in {node.module}" if node.module else ""
        yield text(f"The first node that diverges is {node.node} ({node.op}){module}", "bold")
        if node.source:
            yield text(f"  {node.source}", "cyan")
            yield text(f"    {node.code}")


def _verdict(report: Verification, tells_change: bool = True) -> Parts:
    if report.passed:
        count = len({check.input_shapes for check in report.checks})
        is_plain = count == len(report.checks) and len({check.method for check in report.checks}) == 1
        sizes = (
            "" if len(report.checks) == 1 else f" at {count} sizes" if is_plain else f" in {len(report.checks)} runs"
        )
        worst = _error(max(check.error for check in report.checks))
        if any(check.noise is not None for check in report.checks):
            reason = f"Rounding makes the outputs drift apart by {worst}"
            yield text(f"Matches eager{sizes} layer by layer, on the same inputs. {reason}.", "green")
        else:
            layers = " So does each layer, on the same inputs." * bool(report.tensors_checked)
            allowed = f"{report.tolerance:.2g} is allowed"
            yield text(f"Matches eager{sizes}: the error is {worst}, and {allowed}.{layers}", "green")
    else:
        yield text("Does not match eager.", "bold red")
    if report.allowances:
        yield text(f"Allowances used: {', '.join(dict.fromkeys(each.name for each in report.allowances))}.", "yellow")
    if tells_change and report.quantization_error is not None:
        change = _error(report.quantization_error)
        yield text(f"Quantization itself changes the outputs by {change}, relative to their largest value.")


def _benchmark(report: Benchmark) -> Parts:
    ours = report.contestants[0].milliseconds
    columns: dict[str, Callable[[Contestant], object]] = {
        "": lambda entry: entry.name,
        "ms": lambda entry: "failed" if entry.milliseconds is None else f"{entry.milliseconds:.3f}",
        "Time": lambda entry: f"{entry.milliseconds / ours:.2f}x" if ours and entry.milliseconds else None,
        "Instructions": lambda entry: entry.instructions and f"{entry.instructions:,}",
        "Size": lambda entry: entry.bytes and file_size(entry.bytes),
        "Load, heap": lambda entry: entry.load_peaks and file_size(entry.load_peaks["heap"]),
        "Load, mmap": lambda entry: entry.load_peaks and file_size(entry.load_peaks["mmap"]),
        "Delegates": lambda entry: entry.delegates,
        "Outside": lambda entry: entry.operators_outside,
        "Error": lambda entry: None if entry.error is None else _error(entry.error),
    }
    place = f" of {report.device}" if report.device else ""
    counts = f". Instructions and errors on an emulated {report.emulated}" if report.emulated else ""
    yield text(f"Median times on {counted(report.threads, 'thread')}{place}{counts}", "bold")
    yield from _filled_columns(columns, report.contestants)
    for entry in report.contestants:
        if entry.failure:
            yield text(f"{entry.name}: {entry.failure}", "red")


def _llm_benchmark(report: LlmBenchmark) -> Parts:
    yield text(f"{report.path}: median speeds on {counted(report.threads, 'thread')}", "bold")
    for speed in report.speeds:
        what = f"A prompt of {speed.tokens} tokens" if speed.phase == "prompt" else f"Decoding after {speed.after}"
        yield text(f"{what}: {speed.tokens_per_second:.1f} tokens a second")


def _profile(report: Profile, limit: int | None) -> Parts:
    def time(milliseconds: float) -> tuple[str, str]:
        return f"{milliseconds:.3f}", f"{report.share(milliseconds):.1%}"

    operators, threads = counted(len(report.operators), "operator"), counted(report.threads, "thread")
    yield text(f"{report.path}: {report.milliseconds:.3f} ms in {operators}, on {threads}", "bold")
    for heading, totals in (("Kind", report.kinds), ("Module", report.modules)):
        sums = [(total.name, *time(total.milliseconds), total.operators) for total in totals]
        yield from table(f"By {heading.lower()}", (heading, "ms", "Share", "Count"), sums, limit)
    rows = [
        (row.name, *time(row.milliseconds), f"{row.gflops_per_second:.1f}", _shapes(row.output_shapes), row.module)
        for row in sorted(report.operators, key=lambda row: -row.milliseconds)
    ]
    yield from table("Slowest operators", ("Operator", "ms", "Share", "GFLOP/s", "Output", "Module"), rows, limit)
    unscaled = [(x.name, f"{x.milliseconds:.3f}", f"{x.speedup:.2f}x", x.operators, x.module) for x in report.unscaled]
    yield from table(
        "Operators that do not scale", ("Operator", "ms", "Over 1 thread", "Count", "Module"), unscaled, limit
    )


def _inspection(report: Inspection, limit: int | None) -> Parts:
    weight_bytes = file_size(sum(weight.bytes for weight in report.weights))
    yield text(f"{report.path}: {file_size(report.bytes)}, with {weight_bytes} of weights", "bold")
    yield from requirements(report.requirements)
    yield from _memory(report.memory)
    if report.requirements and report.requirements.shared_state:
        yield text(sharing_advice(report.requirements.shared_state), "yellow")
    if model := report.language_model:
        sizes = f"a context of {model.context} tokens, chunks of {model.chunk} and a vocabulary of {model.vocabulary}"
        yield text(f"A language model with {sizes}. End tokens: {', '.join(map(str, model.end_tokens)) or 'none'}")
    for method in report.methods:
        yield from _method(method, limit)
    for title, weights in (
        ("Weights by size", report.weights),
        ("Weights in the .ptd files", report.weights_apart),
        ("Weights that the file lacks, and a .ptd file must give", report.missing_weights),
    ):
        rows = [(file_size(w.bytes), w.datatype, _shapes([w.shape]), w.used_by, w.module) for w in weights]
        yield from table(title, ("Size", "Type", "Shape", "Used by", "Module"), rows, limit)


def _method(method: MethodContents, limit: int | None) -> Parts:
    inputs, outputs = (", ".join(map(_argument, arguments)) for arguments in (method.inputs, method.outputs))
    yield ""
    yield text(f"{method.name}({inputs}) -> {outputs}", "bold")
    outside = ", ".join(f"{count} {name}" for name, count in method.operators_outside.items()) or "nothing"
    yield text(f"{counted(len(method.delegates), 'delegate')}. Outside: {outside}")
    for number, delegate in enumerate(method.delegates[:limit]):
        kinds = collections.Counter(node.kind for node in delegate.nodes).most_common()
        yield ""
        target = f", for the target {delegate.target}" if delegate.target else ""
        title = text(f"Delegate {number} ({delegate.backend}{target}): ", "bold")
        yield title + text(", ".join(f"{count} {kind}" for kind, count in kinds), "not bold")
        rows = [
            (position, node.kind, node.datatype, _shapes(node.input_shapes), _shapes(node.output_shapes), node.module)
            for position, node in enumerate(delegate.nodes)
        ]
        yield from table("", ("#", "Node", "Type", "Inputs", "Output", "Module"), rows, limit)
    if limit and len(method.delegates) > limit:
        yield text(f"and {counted(len(method.delegates) - limit, 'more delegate')} (--all shows them)", "dim")


def _argument(argument: Argument) -> str:
    shape = "" if argument.shape is None else f"{' up to ' if argument.dynamic else ''}{list(argument.shape)}"
    return f"{argument.name}{': ' if argument.name else ''}{argument.dtype}{shape}"


def _run(report: Run) -> Parts:
    yield text(f"Saved {counted(len(report.outputs), 'output')} to {report.saved_to}", "bold")
    for output in report.outputs:
        yield text(f"  {output.name}: {output.dtype}{list(output.shape)}")


def _filled_columns(columns: Mapping[str, Callable[[Any], object]], entries: Sequence[object]) -> Parts:
    """A row for each entry, without the columns that are None in all."""
    cells = {name: list(map(cell, entries)) for name, cell in columns.items()}
    shown = {name: ["" if x is None else x for x in column] for name, column in cells.items() if set(column) != {None}}
    return table("", list(shown), list(zip(*shown.values(), strict=True)))


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]], limit: int | None = None) -> Parts:
    if not rows:
        return
    if title:
        yield ""
        yield text(title, "bold")
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        is_numeric = column in _NUMERIC_COLUMNS
        grid.add_column(column, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
    for row in rows[:limit]:
        grid.add_row(*map(text, row))
    yield grid
    if limit and len(rows) > limit:
        yield text(f"and {len(rows) - limit} more (--all shows them)", "dim")


def _shapes(shapes: Iterable[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def _error(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "-"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{1000 * part // whole / 10:g}%" if whole else "100%"
