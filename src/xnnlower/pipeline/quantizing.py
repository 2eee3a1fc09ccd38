"""Quantizes each method of a model as it was asked to: by a fixed scheme, by a plan, or by a search."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.filesize import decimal as file_size
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import is_within, module_of
from xnnlower.backend.reading.constants import stored_tensors
from xnnlower.backend.target import Target
from xnnlower.loading.models import Model
from xnnlower.loading.programs import flat_module, is_quantized, last_outputs
from xnnlower.loading.state import written_buffers
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.pipeline.coverage import Explanation, lower_and_explain
from xnnlower.quantization.graph.parts import Kind
from xnnlower.quantization.measuring.accuracy import Results
from xnnlower.quantization.measuring.interpreter import Samples, results_of
from xnnlower.quantization.measuring.samples import Data, data_for
from xnnlower.quantization.plans import Plan
from xnnlower.quantization.quantizer import Choices, Quantizer
from xnnlower.quantization.schemes import Request, fixed_precisions
from xnnlower.quantization.searching.losses import Losses
from xnnlower.quantization.searching.search import Search, options_of
from xnnlower.stock.bundle import Bundle, Runnable
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import CheckFailed, ToolError, failing_as
from xnnlower.support.report import Progress, Report

_NOTABLE_TABLES = 0.1  # Of the weights.


@dataclasses.dataclass(frozen=True)
class QuantizedMethod:
    program: ExportedProgram
    quantizer: Quantizer
    data: Data
    asked: Choices
    choices: Choices  # What was asked, or float32 where a part refused it.
    # What a search leaves behind.
    losses: Losses | None = None
    lowered: tuple[Bundle | None, Explanation] | None = None


@dataclasses.dataclass(frozen=True)
class Quantized:
    request: Request
    methods: Mapping[str, QuantizedMethod]  # Without those that have no weights.
    plan: Plan


def quantize_methods(
    models: Mapping[str, Model],
    request: Request,
    calibration: Mapping[str, Any],
    target: Target,
    exact_modules: Sequence[str],
    new_partitioner: Callable[[], XnnpackPartitioner],
    notes: list[str],
    progress: Progress,
) -> Quantized:
    # A method without weights, such as one that clears a cache, has nothing to quantize.
    names = [name for name, model in models.items() if _reads_matrix(model.program)] or list(models)
    if any(is_quantized(models[name].program) for name in names):
        raise ToolError("the model is quantized already; leave out --quantize")
    for name in names:
        if request.plan:
            request.plan.check_method(name, has_data=calibration[name] is not None)
    data = {name: data_for(models[name], calibration[name], request.holds_out, notes) for name in names}
    _note_doubts(request, data, target, notes)
    methods = {}
    with StockProcess() if request.bar else contextlib.nullcontext() as process, failing_as("quantizing failed"):
        quantizers = {name: Quantizer(models[name].program, target, progress) for name in names}
        for each in quantizers.values():
            each.parts = [x for x in each.parts if not is_within(module_of(x.nodes[0]), exact_modules)]
        planned = {name: request.plan.precisions(name, each.parts) for name, each in quantizers.items() if request.plan}
        for name, quantizer in quantizers.items():
            progress(f"Quantizing {name}" if len(models) > 1 else "Quantizing")
            if process:
                methods[name] = _searched(name, quantizer, request, data[name], new_partitioner, process, notes)
            else:
                methods[name] = _as_asked(quantizer, request, data[name], planned.get(name), notes)
    plan = Plan(
        target.cpu,
        request.refine,
        request.holds_out,
        {name: each.digest for name, each in data.items() if each.digest},
        {
            name: {part.name: x for part, x in each.choices.items() if not part.obstacle}
            for name, each in methods.items()
        },
    )
    return Quantized(request, methods, plan)


def runtime_results(
    process: StockProcess, pte: Runnable, method: str, program: ExportedProgram, samples: Samples
) -> Results:
    """Each sample meets the model's initial state."""
    count = len(program.graph_signature.user_outputs)
    if written_buffers(program):
        results = [process.run(pte, sample, method) for sample in samples]
    else:
        results = process.run_in_order(pte, [(method, sample) for sample in samples])
    return [last_outputs(each, count) for each in results]


def float_results(program: ExportedProgram, samples: Samples) -> Results:
    with failing_as("the model fails on its samples in eager PyTorch"):
        return results_of(flat_module(program), program, samples)


def _reads_matrix(program: ExportedProgram) -> bool:
    written = written_buffers(program)
    return any(x.dim() > 1 for node, name, x in stored_tensors(program) if node.users and name not in written)


def _note_doubts(request: Request, data: Mapping[str, Data], target: Target, notes: list[str]) -> None:
    plan = request.plan
    for name, each in data.items():
        if plan and plan.calibration.get(name, each.digest) != each.digest:
            notes.append("The plan was made with other calibration data, so the file will differ from its first.")
        if request.scheme == "static" or request.refine or (plan and "static" in plan.methods[name].values()):
            notes.extend({each.warning} - {"", *notes})
    if plan and plan.target != target.cpu:
        notes.append(f"The plan was made for the target {plan.target}, and this file is for {target.cpu}.")


def _as_asked(
    quantizer: Quantizer, request: Request, data: Data, planned: Choices | None, notes: list[str]
) -> QuantizedMethod:
    def wishes() -> Choices:
        return fixed_precisions(quantizer.parts, request.scheme, request.embeddings) if planned is None else planned

    quantizer.calibrate(data.calibration, request.refine, [part for part, x in wishes().items() if x == "static"])
    asked = wishes()  # Calibration has found the masks.
    choices = {part: "float32" if part.refusal(precision) else precision for part, precision in asked.items()}
    if planned is None and set(choices.values()) <= {"float32"}:
        if request.scheme is None:
            raise ToolError("the model has no float32 lookup table for --embeddings to quantize")
        layers = "linear layer" if request.scheme == "int4" else "linear layer or convolution"
        raise ToolError(f"the model has no float32 {layers} that {request.scheme} quantization applies to")
    tables = sum(part.weight.nbytes for part in choices if part.kind is Kind.TABLE)
    if planned is None and not request.embeddings and tables > _NOTABLE_TABLES * sum(x.weight.nbytes for x in choices):
        notes.append(f"The lookup tables stay float32, and take {file_size(tables)}. --embeddings quantizes them.")
    return QuantizedMethod(quantizer.export(choices), quantizer, data, asked, choices)


def _searched(
    method: str,
    quantizer: Quantizer,
    request: Request,
    data: Data,
    new_partitioner: Callable[[], XnnpackPartitioner],
    process: StockProcess,
    notes: list[str],
) -> QuantizedMethod:
    if all(part.obstacle or part.kind is Kind.JOIN for part in quantizer.parts):
        raise ToolError("the model has no float32 linear layer, convolution or lookup table to quantize")
    bar, expected = request.bar, float_results(quantizer.program, data.held_out)
    tried: list[QuantizedMethod] = []
    assert bar is not None
    bar.judge(expected, expected)  # A metric that fails does so before the long work.
    quantizer.calibrate(data.calibration, request.refine, quantizer.parts)

    def on_runtime(choices: Choices) -> Results:
        program = quantizer.export(choices)
        pte, explanation = lower_and_explain({method: program}, new_partitioner(), notes)
        if pte is None or explanation.missing_kernels:
            missing = ", ".join(explanation.missing_kernels)
            raise CheckFailed(f"accuracy can't be measured: the runtime has no kernel for {missing}", explanation)
        tried[:] = [QuantizedMethod(program, quantizer, data, choices, choices, search.losses, (pte, explanation))]
        return runtime_results(process, pte, method, program, data.held_out)

    search = Search(quantizer, options_of(quantizer, request.embeddings), request.prefer, bar, data.held_out)
    choices, score = search.best(expected, on_runtime)
    miss = f"The closest quantized plan that was tried gave {search.closest_miss}." if search.closest_miss else ""
    if not score.passed:
        raise CheckFailed(
            f"no plan for {method} keeps {bar}: the most accurate, with every layer in float32, gives {score}",
            Report(notes=[*notes, miss] if miss else notes),
        )
    if set(choices.values()) <= {"float32"}:
        cause = f"only that keeps {bar}. {miss}" if miss else "nothing else would be faster on this target."
        notes.append(f"Every layer of {method} stays float32, since {cause}")
    return tried[0]
