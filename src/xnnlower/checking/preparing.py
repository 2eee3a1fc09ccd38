"""From what the user gives to the programs that get lowered, which all the commands that take a model share."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import tensors_of
from xnnlower.checking.building import partitioners
from xnnlower.checking.float16 import check_module_names, fragile_modules
from xnnlower.loading.models import Model, ModelSource, for_each_method, load_programs, with_inputs
from xnnlower.loading.programs import slots_of, with_arrays
from xnnlower.loading.state import shared_buffers, written_buffers
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.quantization.calibration import calibration_samples
from xnnlower.support.arrays import Inputs, fit, read_arrays, with_folders_listed
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Prepared:
    models: Mapping[str, Model]  # By method, as the user gave them.
    programs: Mapping[str, ExportedProgram]  # What gets lowered: their programs, quantized if that was asked for.
    scheme: str | None
    precision: str
    new_partitioner: Callable[..., XnnpackPartitioner]  # Each lowering takes a new one.
    notes: list[str]


def prepare(
    source: ModelSource,
    inputs: Inputs,
    method: str | None,
    scheme: str | None,
    calibration: Any,
    progress: Progress,
    **options: Any,
) -> Prepared:
    """`options` are the partitioner's."""
    new_partitioner, precision = partitioners(progress=progress, **options), options["precision"]
    if calibration is not None and scheme != "static" and precision != "fp16":
        raise ToolError("calibration data is used only by --quantize static and --precision fp16")
    kept = [options["keep_float32"]] if isinstance(options["keep_float32"], str) else list(options["keep_float32"])
    if kept and precision != "fp16":
        raise ToolError("--keep-float32 needs --precision fp16")
    notes: list[str] = []
    progress("Loading the model")
    exported = load_programs(source, method, inputs, notes)
    if shared := shared_buffers(exported):
        notes.append(f"The methods share the buffers {', '.join(shared)}, so the app must load them on shared memory.")
    given, data = for_each_method(inputs, exported, "--inputs"), for_each_method(calibration, exported, "--calibration")
    models = {name: with_inputs(program, _samples(program, given[name], notes)) for name, program in exported.items()}
    # Calibration data may be read twice.
    data = {
        name: with_folders_listed(list(each) if isinstance(each, Iterator) else each) for name, each in data.items()
    }
    programs = {name: model.program for name, model in models.items()}
    if scheme is not None:
        programs = _quantized(models, scheme, data, notes, progress)
    if precision == "fp16":
        check_module_names(kept, programs.values())
        for name, model in models.items():
            samples = model.samples if data[name] is None else calibration_samples(model.program, data[name], notes)
            with failing_as("the model fails on its inputs in eager PyTorch"):
                kept = fragile_modules(programs[name], samples, kept, notes, progress)
        new_partitioner = functools.partial(new_partitioner, keep_float32=kept)
    return Prepared(models, programs, scheme, precision, new_partitioner, notes)


def _samples(program: ExportedProgram, inputs: Inputs, notes: list[str]) -> list[list[Any]]:
    """One set of inputs, or else many, as calibration data holds them."""
    if inputs is None:
        return []
    inputs, own_notes = with_folders_listed(inputs), list[str]()
    try:
        samples = [with_arrays(program, fit(read_arrays(inputs), slots_of(program), own_notes))]
    except ToolError as as_one_set:
        try:
            return calibration_samples(program, inputs, notes)
        except ToolError as as_many:
            # Several files for one input can only be several samples.
            raise as_many if len(slots_of(program)) == 1 else as_one_set from None
    notes += own_notes
    return samples


def _quantized(
    models: Mapping[str, Model], scheme: str, data: Mapping[str, Any], notes: list[str], progress: Progress
) -> dict[str, ExportedProgram]:
    from xnnlower.quantization.schemes import quantized  # Slow to import.

    # A method without weights, such as one that clears a cache, has nothing to quantize.
    weighted = [name for name, model in models.items() if _reads_matrix(model.program)] or list(models)
    return {
        name: quantized(model, scheme, data[name] if scheme == "static" else None, notes, progress)
        if name in weighted
        else model.program
        for name, model in models.items()
    }


def _reads_matrix(program: ExportedProgram) -> bool:
    written = written_buffers(program)
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    stored = (node for node, spec in pairs if spec.target is not None and spec.target not in written and node.users)
    return any(tensor.dim() > 1 for node in stored for tensor in tensors_of(node))
