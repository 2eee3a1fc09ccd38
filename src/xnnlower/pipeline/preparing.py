"""From what the user gives to the programs that get lowered, which all the commands that take a model share."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram

from xnnlower.backend.target import Target
from xnnlower.loading.models import Model, ModelSource, for_each_method, load_programs, with_inputs
from xnnlower.loading.passing import PassedState
from xnnlower.loading.programs import slots_of, with_arrays
from xnnlower.loading.pte_files import INITIAL_STATE_METHOD, state_names_method
from xnnlower.loading.state import shared_buffers, written_buffers
from xnnlower.loading.tags import with_storage_marks
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.pipeline.building import partitioners, to_bytes, to_edge
from xnnlower.pipeline.coverage import Explanation, lower_and_explain
from xnnlower.pipeline.float16 import check_module_names, fragile_modules
from xnnlower.pipeline.options import Options
from xnnlower.quantization.measuring.samples import calibration_samples
from xnnlower.serialization.requirements import sharing_advice
from xnnlower.stock.bundle import Bundle
from xnnlower.support.arrays import Inputs, fit, read_arrays, with_folders_listed
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.report import Progress

if TYPE_CHECKING:
    from xnnlower.pipeline.quantizing import Quantized


@dataclasses.dataclass(frozen=True)
class Prepared:
    models: Mapping[str, Model]  # By method, as the user gave them.
    programs: Mapping[str, ExportedProgram]  # What gets lowered: their programs, quantized if that was asked for.
    quantized: "Quantized | None"
    precision: str
    new_partitioner: Callable[..., XnnpackPartitioner]  # Each lowering takes a new one.
    notes: list[str]
    constant_methods: Mapping[str, Any]

    def lowered(self) -> tuple[Bundle | None, Explanation]:
        """A search has lowered a model of one method already."""
        if self.quantized and len(self.programs) == 1 and not self.constant_methods:
            (method,), (program,) = self.quantized.methods.values(), self.programs.values()
            if method.lowered and method.program is program:
                return method.lowered
        return lower_and_explain(self.programs, self.new_partitioner(), self.notes, self.constant_methods)

    def fresh(self) -> bytes:
        return to_bytes(to_edge(self.programs, self.new_partitioner(), self.constant_methods))


def prepare(source: ModelSource, inputs: Inputs, options: Options, progress: Progress) -> Prepared:
    new_partitioner = partitioners(progress=progress, **options.for_partitioner())
    method, state, precision, request = options.method, options.state, options.precision, options.request
    notes: list[str] = []
    progress("Loading the model")
    exported = load_programs(source, method, inputs, notes, with_others=state == "passed")
    wanted = [method] if method else list(exported)
    given, data = (
        for_each_method(inputs, wanted, "--inputs"),
        for_each_method(options.calibration, wanted, "--calibration"),
    )
    originals = {name: with_inputs(each, _samples(each, given.get(name), notes)) for name, each in exported.items()}
    # Calibration data may be read twice.
    data = {name: list(each) if isinstance(each, Iterator) else each for name, each in data.items()}
    data = {name: with_folders_listed(each, notes) for name, each in data.items()}
    models, passing, shared = originals, None, shared_buffers(exported)
    # As an argument, what another method writes is never taken for a weight, and its samples are real.
    # A contract's samples are calls in their order, so the same goes for what a method keeps to itself.
    passed = sorted(set(shared).union(*map(written_buffers, exported.values()))) if options.contract else shared
    if passed and (state == "passed" or request or precision == "fp16"):
        passing = PassedState(originals, passed)
        data |= _with_state(passing, originals, data, notes)
        models = passing.models()
    models = {name: models[name] for name in wanted}
    programs = {name: model.program for name, model in models.items()}
    quantized, exact = None, options.contract.exact_modules if options.contract else ()
    if request:
        from xnnlower.pipeline.quantizing import quantize_methods  # Slow to import.

        target = Target.of(options.target, options.runtime)
        quantized = quantize_methods(models, request, data, target, exact, new_partitioner, notes, progress)
        programs |= {name: each.program for name, each in quantized.methods.items()}
    if precision == "fp16":
        kept = [options.keep_float32] if isinstance(options.keep_float32, str) else list(options.keep_float32)
        check_module_names(kept, programs.values())
        kept += exact
        for name, model in models.items():
            samples = model.samples if data[name] is None else calibration_samples(model.program, data[name], notes)
            with failing_as("the model fails on its inputs in eager PyTorch"):
                kept = fragile_modules(programs[name], samples, kept, notes, progress)
        new_partitioner = functools.partial(new_partitioner, keep_float32=kept)
    if passing and state != "passed":
        programs = {
            name: originals[name].program if program is models[name].program else passing.with_buffers(name, program)
            for name, program in programs.items()
        }
        models = originals
    programs = with_storage_marks(programs, exported, options.data_tag)
    constant_methods = dict(options.contract.constant_methods) if options.contract else {}
    if passing and state == "passed":
        if INITIAL_STATE_METHOD in exported:
            raise ToolError(f"--state passed adds a method {INITIAL_STATE_METHOD}, so rename the model's own")
        if passing.result_names(INITIAL_STATE_METHOD):
            models[INITIAL_STATE_METHOD] = passing.initial()
            programs[INITIAL_STATE_METHOD] = models[INITIAL_STATE_METHOD].program
        constant_methods |= {state_names_method(name): passing.result_names(name) for name in programs}
    elif shared:
        notes.append(sharing_advice(shared))
    elif state == "passed":
        notes.append("No two methods share a buffer that one of them writes, so there is no state to pass.")
    return Prepared(models, programs, quantized, precision, new_partitioner, notes, constant_methods)


def _with_state(
    passing: PassedState, models: Mapping[str, Model], data: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    given = {name: calibration_samples(models[name].program, x, notes) for name, x in data.items() if x is not None}
    samples = passing.with_state(given) if given else {}
    return {name: [[x for x in sample if hasattr(x, "shape")] for sample in samples[name]] for name in given}


def _samples(program: ExportedProgram, inputs: Inputs, notes: list[str]) -> list[list[Any]]:
    """One set of inputs, or else many, as calibration data holds them."""
    if inputs is None:
        return []
    inputs, own_notes = with_folders_listed(inputs, notes), list[str]()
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
