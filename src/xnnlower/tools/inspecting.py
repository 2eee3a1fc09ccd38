"""`xnnlower inspect`: what a .pte holds, whichever partitioner wrote it."""

import contextlib
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator

from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.loading.pte_files import DataFiles, Signature, listed, own_methods, reading_files
from xnnlower.runtime.memory import Data, address, as_bytes
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Graph, Named, Node, Shape
from xnnlower.serialization.memory import Memory, memory_of
from xnnlower.serialization.program import XNNPACK_BACKEND, Delegate, Dynamism, Method, ProgramValue, Tensor
from xnnlower.serialization.pte import read_ptd, read_pte, xnnpack_graphs
from xnnlower.serialization.requirements import Requirements, byte_size, requirements_of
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
    weights: list[Weight]  # Those in the file, largest first. Bytes that have several readers are listed once.
    language_model: LanguageModel | None = None  # What the file tells ExecuTorch's LLM runner.
    requirements: Requirements | None = None
    weights_apart: list[Weight] = dataclasses.field(default_factory=list)  # Those in the .ptd files that were given.
    missing_weights: list[Weight] = dataclasses.field(default_factory=list)  # Those that are in neither.
    memory: Memory | None = None


def inspect(pte: FilePath, *, method: str | None = None, data: DataFiles = None) -> Inspection:
    """List a file's methods, or just one, with the nodes of their delegates and their weights."""
    with reading_files():
        program = read_pte(pte)
        model = LanguageModel.of(program)
        names = [name for name in own_methods(program) if not (model and name in model.constant_methods())]
        signatures = [Signature.of(program, name) for name in ([method] if method else names)]
        methods = list(map(_method_contents, signatures))
        weights = [each for signature in signatures for each in _weights(signature.method)]
        apart = {key: view for path in listed(data) for key, view in read_ptd(path).items()}
        requirements, memory = requirements_of(program), memory_of(program)
    inside: list[tuple[Data, Weight]] = [(place, weight) for place, weight in weights if isinstance(place, memoryview)]
    inside += {place: weight for place, weight in weights if isinstance(place, bytes)}.items()  # Equal blobs are one.
    named = {place: weight for place, weight in reversed(weights) if isinstance(place, str)}
    inside += [(program.named_data[key], named.pop(key)) for key in program.named_data if key in named]
    outside = [(apart[key], named.pop(key)) for key in apart if key in named]
    return Inspection(
        path=os.fspath(pte),
        bytes=os.path.getsize(pte),
        methods=methods,
        weights=_by_size(_stored_once(inside)),
        language_model=model,
        requirements=requirements,
        weights_apart=_by_size(_stored_once(outside)),
        missing_weights=_by_size(named.values()),
        memory=memory,
        notes=[],
    )


def _weights(method: Method) -> Iterator[tuple[Data | str, Weight]]:
    """Each with its bytes, or with the key that finds them."""
    for tensor in method.values:
        if isinstance(tensor, Tensor) and (place := tensor.external_key or tensor.data):
            yield place, Weight(byte_size(tensor), tensor.dtype, tensor.sizes, "program", "")
    for graph in xnnpack_graphs(method):
        readers = {value_id: node for node in reversed(graph.nodes) for value_id in node.inputs}
        for value_id, value in graph.values.items():
            if (constant := value.constant) and (node := readers.get(value_id)):
                module = graph.source_of(node).module
                weight = Weight(constant.size, value.datatype.name.lower(), value.dims, node.op.name, module)
                yield constant.key if isinstance(constant, Named) else constant.data, weight


def _stored_once(weights: Iterable[tuple[Data, Weight]]) -> Iterator[Weight]:
    """Keys and constants may share their bytes, as those of a tied table do."""
    end = 0
    for start, weight in sorted(
        ((address(as_bytes(data)), weight) for data, weight in weights), key=lambda pair: (pair[0], -pair[1].bytes)
    ):
        if start >= end:
            end = start + weight.bytes
            yield weight


def _by_size(weights: Iterable[Weight]) -> list[Weight]:
    return sorted(weights, key=lambda weight: -weight.bytes)


def _method_contents(signature: Signature) -> MethodContents:
    method = signature.method

    def described(names: list[str], indices: tuple[int, ...]) -> list[Argument]:
        return [_argument(name, method.values[index]) for name, index in zip(names, indices, strict=True)]

    return MethodContents(
        name=method.name,
        inputs=described(signature.names, method.inputs),
        outputs=described(signature.result_names, method.outputs),
        delegates=[_delegate_contents(call.delegate) for call in method.delegate_calls],
        operators_outside=dict(Counter(method.operators).most_common()),
    )


def _argument(name: str, value: ProgramValue) -> Argument:
    if isinstance(value, Tensor):
        return Argument(name, value.dtype, value.sizes, value.dynamism is not Dynamism.STATIC)
    return Argument(name, repr(value), None, False)


def _delegate_contents(delegate: Delegate) -> DelegateContents:
    if delegate.backend != XNNPACK_BACKEND:
        return DelegateContents(delegate.backend, [])
    graph = read_blob(delegate.blob)
    if not all(value_id in graph.values for node in graph.nodes for value_id in (*node.inputs, *node.outputs)):
        raise FormatError("the file is damaged: a delegate's node refers to a value that it does not define")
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
