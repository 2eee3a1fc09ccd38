"""`xnnlower inspect`: what a .pte holds, whichever partitioner wrote it."""

import contextlib
import dataclasses
import json
import os
from collections import Counter

from xnnlower.llm.files import LanguageModel
from xnnlower.loading.pte_files import INPUT_NAMES_METHOD, Signature, reading_files
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Graph, Node, Shape
from xnnlower.serialization.program import XNNPACK_BACKEND, Delegate, Dynamism, ProgramValue, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import Requirements, requirements_of
from xnnlower.support.files import FilePath
from xnnlower.support.report import Report


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    dtype: str  # For a number, string or None that was fixed at export: its value.
    shape: Shape | None
    dynamic: bool  # If so, the shape holds upper bounds.


@dataclasses.dataclass(frozen=True)
class DelegateNode:
    kind: str
    datatype: str
    input_shapes: list[Shape]  # As XNNPACK has them: images are NHWC.
    output_shapes: list[Shape]
    module: str
    line: str


@dataclasses.dataclass(frozen=True)
class DelegateContents:
    backend: str
    nodes: list[DelegateNode]  # Empty for other backends than XNNPACK.
    target: str | None = None  # The kind of CPU that it was made for, if the file says.


@dataclasses.dataclass(frozen=True)
class MethodContents:
    name: str
    inputs: list[Argument]
    outputs: list[Argument]
    delegates: list[DelegateContents]
    operators_outside: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Weight:
    bytes: int
    datatype: str
    shape: Shape
    used_by: str  # The kind of its first reader, or "program" for a constant that the delegates do not own.
    module: str


@dataclasses.dataclass(frozen=True)
class Inspection(Report):
    path: str
    bytes: int
    methods: list[MethodContents]
    weights: list[Weight]  # Largest first. One that several nodes share is listed once.
    language_model: LanguageModel | None = None  # What the file tells ExecuTorch's LLM runner.
    requirements: Requirements | None = None


def inspect(pte: FilePath, *, method: str | None = None) -> Inspection:
    """List a file's methods, or just one, with the nodes of their delegates and their weights."""
    methods = []
    weights: dict[object, Weight] = {}
    with reading_files():
        program = read_pte(pte)
        model = LanguageModel.of(program)
        for name in [method] if method else program.methods:
            if not name.startswith(INPUT_NAMES_METHOD) and not (model and name in model.constant_methods()):
                methods.append(_method_contents(Signature.of(program, name), weights))
        requirements = requirements_of(program)
    by_size = sorted(weights.values(), key=lambda weight: -weight.bytes)
    return Inspection(os.fspath(pte), os.path.getsize(pte), methods, by_size, model, requirements, notes=[])


def _method_contents(signature: Signature, weights: dict[object, Weight]) -> MethodContents:
    method = signature.method
    for value in method.values:
        if isinstance(value, Tensor) and value.data is not None:
            weights[object()] = Weight(len(value.data), value.dtype, value.sizes, "program", "")
    return MethodContents(
        name=method.name,
        inputs=[_argument(name, method.values[i]) for name, i in zip(signature.names, method.inputs, strict=True)],
        outputs=[_argument("", method.values[index]) for index in method.outputs],
        delegates=[_delegate_contents(call.delegate, weights) for call in method.delegate_calls],
        operators_outside=dict(Counter(method.operators).most_common()),
    )


def _argument(name: str, value: ProgramValue) -> Argument:
    if isinstance(value, Tensor):
        return Argument(name, value.dtype, value.sizes, value.dynamism is not Dynamism.STATIC)
    return Argument(name, repr(value), None, False)


def _delegate_contents(delegate: Delegate, weights: dict[object, Weight]) -> DelegateContents:
    if delegate.backend != XNNPACK_BACKEND:
        return DelegateContents(delegate.backend, [])
    graph = read_blob(delegate.blob)
    if not all(value_id in graph.values for node in graph.nodes for value_id in (*node.inputs, *node.outputs)):
        raise FormatError("the file is damaged: a delegate's node refers to a value that it does not define")
    for node in graph.nodes:
        module = graph.source_of(node).module
        for value in (graph.values[value_id] for value_id in node.inputs):
            if value.constant is not None:
                weight = Weight(value.constant.size, value.datatype.name.lower(), value.dims, node.op.name, module)
                weights.setdefault(value.constant, weight)
    return DelegateContents(delegate.backend, [_described(node, graph) for node in graph.nodes], _target(delegate))


def _target(delegate: Delegate) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):  # The file runs without a readable context.
        return str(json.loads(delegate.context)["target"]["cpu"])
    return None


def _described(node: Node, graph: Graph) -> DelegateNode:
    source = graph.source_of(node)
    return DelegateNode(
        kind=node.op.name,
        datatype=graph.values[node.outputs[0]].datatype.name.lower(),
        input_shapes=[graph.values[value_id].dims for value_id in node.inputs],
        output_shapes=[graph.values[value_id].dims for value_id in node.outputs],
        module=source.module,
        line=source.line,
    )
