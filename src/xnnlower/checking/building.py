"""The steps from a model to the bytes of a .pte, which all the commands that take a model share."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from xnnlower.checking.float16 import fragile_modules
from xnnlower.loading.models import Model, ModelSource, load_model
from xnnlower.loading.pte_files import INPUT_NAMES_METHOD
from xnnlower.loading.sizes import input_nodes
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.quantization.calibration import calibration_samples
from xnnlower.runtime.errors import LibraryError
from xnnlower.runtime.library import xnnpack
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.stock import runtime as stock_runtime  # noqa: F401  (quantizing outside a delegate needs its kernels' schemas)
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Prepared:
    model: Model  # As the user gave it.
    program: ExportedProgram  # What gets lowered: the model's program, quantized if that was asked for.
    scheme: str | None
    notes: list[str]
    new_partitioner: Callable[[], XnnpackPartitioner]  # Each lowering takes a new one.
    precision: str


def prepare(
    source: ModelSource, inputs: Inputs, scheme: str | None, calibration: Any, progress: Progress, **options: Any
) -> Prepared:
    """`options` are the partitioner's."""
    new_partitioner, precision = partitioners(progress=progress, **options), options.get("precision", "fp32")
    if calibration is not None and scheme != "static" and precision != "fp16":
        raise ToolError("calibration data is used only by --quantize static and --precision fp16")
    kept = options.get("keep_float32", ())
    if kept and precision != "fp16":
        raise ToolError("--keep-float32 needs --precision fp16")
    notes: list[str] = []
    model = load_model(source, inputs, notes, progress)
    program = model.program
    if isinstance(calibration, Iterator):
        calibration = list(calibration)  # It may be read twice.
    if scheme is not None:
        from xnnlower.quantization.schemes import quantized  # Slow to import.

        program = quantized(model, scheme, calibration if scheme == "static" else None, notes, progress)
    if precision == "fp16":
        samples = [model.arguments] if calibration is None else calibration_samples(model.program, calibration, notes)
        with failing_as("the model fails on its inputs in eager PyTorch"):
            kept = fragile_modules(program, samples, [kept] if isinstance(kept, str) else kept, notes, progress)
        new_partitioner = functools.partial(new_partitioner, keep_float32=kept)
    return Prepared(model, program, scheme, notes, new_partitioner, precision)


def partitioners(**options: Any) -> Callable[[], XnnpackPartitioner]:
    """What makes a partitioner for each lowering. A bad option is told now, before the model loads."""
    try:
        XnnpackPartitioner(**options)
        if options.get("tune"):
            xnnpack()
            ThreadPool(options.get("threads", 1)).close()
    except (ValueError, LibraryError) as error:
        raise ToolError(str(error)) from None
    return functools.partial(XnnpackPartitioner, **options)


def to_edge(program: ExportedProgram, partitioner: Partitioner) -> EdgeProgramManager:
    names = [node.name for node in input_nodes(program)]
    with failing_as("lowering failed"):
        return to_edge_transform_and_lower(
            program,
            partitioner=[partitioner],
            constant_methods={INPUT_NAMES_METHOD: names} if names else None,
            # An operator outside the core set is better told as a missing kernel, with its line, than as a stack trace.
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )


def to_bytes(edge: EdgeProgramManager) -> bytes:
    # By default ExecuTorch leaves out the initial values of the buffers that a model writes to.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    with failing_as("ExecuTorch could not write the program"):
        return edge.to_executorch(config).buffer
