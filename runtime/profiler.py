"""Time per XNNPACK operator, traced back to the user's model."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xnnlower.runtime.alignment import align
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.model import DataFiles, Model, read_method
from xnnlower.runtime.tensors import plausible_inputs
from xnnlower.serialization.graph import (
    BINARY,
    UNARY,
    UNKNOWN_SOURCE,
    ArgMaxPooling,
    Convolution,
    Node,
    Op,
    Pooling,
    Shape,
)
from xnnlower.serialization.pte import PathOrBytes


@dataclass(frozen=True)
class OperatorProfile:
    name: str  # XNNPACK's own, such as "Convolution (NHWC, F32) IGEMM".
    milliseconds: float  # The median over the runs. XNNPACK counts whole microseconds.
    input_shapes: tuple[Shape, ...]  # As XNNPACK has them: images are NHWC.
    output_shapes: tuple[Shape, ...]
    flops: int  # A multiply-add counts as two, and moving data as none.
    gflops_per_second: float
    # Where the operator came from. Empty for files that don't record it, such as the stock partitioner's.
    op: str
    module: str
    line: str


def profile(
    source: PathOrBytes,
    inputs: Sequence[Any] | None = None,
    threads: int = 1,
    runs: int = 10,
    method: str = "forward",
    data: DataFiles = (),
) -> list[OperatorProfile]:
    """Run a fully delegated .pte `runs` times after a warm-up, and report on its operators in the order they ran.

    Without `inputs` it makes random ones at the file's sizes, which for dynamic shapes are the upper bounds.
    """
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    with Model(*read_method(source, method, data), threads, profile=True) as model:
        return profile_model(model, inputs, runs)


def profile_model(model: Model, inputs: Sequence[Any] | None, runs: int) -> list[OperatorProfile]:
    """As `profile`, for a model that was made with `profile=True`."""
    inputs = plausible_inputs(model.inputs) if inputs is None else inputs
    timings: dict[Executor, list[list[tuple[str, float]]]] = {step.executor: [] for step in model.steps}
    model(*inputs)
    for _ in range(runs):
        model(*inputs)
        for executor, history in timings.items():
            history.append(executor.operator_timings())
    return [row for executor, history in timings.items() for row in describe_operators(executor, history)]


def describe_operators(executor: Executor, runs: Sequence[Sequence[tuple[str, float]]]) -> list[OperatorProfile]:
    """The profile of one graph, from what `executor.operator_timings()` gave after each run."""
    graph, shapes = executor.graph, executor.value_shapes()
    names = [name for name, _ in runs[0]]
    nodes = align(graph, names)
    rows = []
    neighbour = next(filter(None, nodes), None)
    for index, (name, node) in enumerate(zip(names, nodes, strict=True)):
        # What XNNPACK adds, such as a conversion for want of a 16-bit kernel, is charged to the line before it.
        neighbour = node or neighbour
        origin = graph.source_of(neighbour) if neighbour else UNKNOWN_SOURCE
        milliseconds = statistics.median(run[index][1] for run in runs)
        flops = _flops(node, shapes) if node else 0
        rows.append(
            OperatorProfile(
                name=name,
                milliseconds=milliseconds,
                input_shapes=tuple(shapes[value_id] for value_id in node.inputs) if node else (),
                output_shapes=tuple(shapes[value_id] for value_id in node.outputs) if node else (),
                flops=flops,
                gflops_per_second=flops / milliseconds / 1e6 if milliseconds else 0.0,
                op=origin.op,
                module=origin.module,
                line=origin.line,
            )
        )
    return rows


def _flops(node: Node, shapes: Mapping[int, Shape]) -> int:
    source = shapes[node.inputs[0]]
    reads, writes = math.prod(source), math.prod(shapes[node.outputs[0]])
    match node.params:
        case Convolution() as window if node.op is Op.ConvTranspose2d:
            return 2 * reads * window.taps * window.group_output_channels
        case Convolution() as window:
            return 2 * writes * window.taps * shapes[node.inputs[1]][-1 if node.op is Op.Conv2d else 0]
        case Pooling() as window:
            return writes * window.taps
        case ArgMaxPooling():
            return reads
    if node.op in (Op.FullyConnected, Op.BatchMatrixMultiply):
        return 2 * writes * source[-1]
    if node.op in (Op.GlobalAvgPooling2d, Op.Softmax):
        return reads
    return writes if node.op in UNARY | BINARY else 0
