"""What an app must have to load a file: a release of ExecuTorch, libraries, a CPU, memory and weights."""

import collections
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xnnlower.serialization.graph import BINARY, CONVOLUTIONS, POOLINGS, UNARY, WEIGHTED, Datatype, Graph, Named, Op
from xnnlower.serialization.program import XNNPACK_BACKEND, Method, Program, Tensor
from xnnlower.serialization.pte import xnnpack_graphs
from xnnlower.serialization.pte_schema import DTYPES

OLDEST_RUNTIME = "1.0"
INT64_RESULTS = "1.4.1"  # The oldest release that is known not to crash on a delegate's int64 result.
_RECURRENCE, RECURRENCE_SINCE = "llama::gated_delta_rule.out", "1.5"
_NODES_SINCE = {Op.Copy: "1.1", Op.Sin: "1.1", Op.Cos: "1.1", Op.ApproxGelu: "1.6"}
ARITHMETIC = frozenset(
    {
        *BINARY,
        *UNARY,
        *WEIGHTED,
        *POOLINGS,
        Op.BatchMatrixMultiply,
        Op.Softmax,
        Op.GlobalAvgPooling2d,
        Op.StaticResizeBilinear2D,
    }
)
# By an operator's namespace: the product of the Swift package, and the CMake target.
_KERNELS = {
    "aten": ("kernels_optimized", "optimized_native_cpu_ops_lib"),
    "dim_order_ops": ("kernels_optimized", "optimized_native_cpu_ops_lib"),
    "quantized_decomposed": ("kernels_quantized", "quantized_ops_lib"),
    "llama": ("kernels_llm", "custom_ops"),
    "torchao": ("kernels_torchao", "torchao_ops_executorch"),
}
_ANDROID_LIBRARY = "org.pytorch:executorch-android"
_ANDROID_BACKENDS = {"VulkanBackend": f"{_ANDROID_LIBRARY}-vulkan", "QnnBackend": "qnn_executorch_backend"}
_IOS_BACKENDS = {XNNPACK_BACKEND: "backend_xnnpack", "CoreMLBackend": "backend_coreml", "MPSBackend": "backend_mps"}
_ELEMENT_SIZES = dict(DTYPES.values())
_RUNNER_METHOD = "get_max_seq_len"  # ExecuTorch's runner for language models starts by calling it.
LLM_KERNELS = "llama::"  # How the names of the operators for language models begin.


@dataclass(frozen=True)
class Requirements:
    runtime: str  # The oldest release that loads the delegates, and has the operators for language models.
    runtime_reason: str  # What the release before it lacks.
    runtime_without_float16: str  # The same, on a CPU without float16 arithmetic, such as the Cortex-A53.
    android: list[str]  # The library from Maven, and any CMake target that it does not contain.
    ios: list[str]  # Products of the Swift package.
    other_backends: list[str] = field(default_factory=list)  # Beside XNNPACK.
    own_kernels: list[str] = field(default_factory=list)  # Operators that none of ExecuTorch's libraries has.
    arm_cpu: str = "armv8"  # The oldest kind that the kernels run on.
    shared_state: list[str] = field(default_factory=list)  # The buffers for which it needs `share_memory_arenas`.
    data_bytes: int = 0  # Of the weights that are in .ptd files.


def requirements_of(program: Program) -> Requirements:
    methods = program.methods.values()
    graphs = {method.name: xnnpack_graphs(method) for method in methods}
    every_graph = [graph for each in graphs.values() for graph in each]
    runtime, reason = oldest_runtime(every_graph)
    if any(_gives_int64(method, graphs[method.name]) for method in methods):
        runtime, reason = max((runtime, reason), (INT64_RESULTS, "an int64 result"))
    if any(_RECURRENCE in method.operators for method in methods):
        runtime, reason = max((runtime, reason), (RECURRENCE_SINCE, "the operator for recurrent layers"))
    computes_in_half = any(
        node.op in ARITHMETIC and graph.values[node.outputs[0]].datatype is Datatype.FP16
        for graph in every_graph
        for node in graph.nodes
    )
    operators = sorted({name for method in methods for name in method.operators if not _is_built_in(name)})
    namespaces = {name: name.partition("::")[0] for name in operators}
    kernels = sorted({_KERNELS[namespace] for namespace in namespaces.values() if namespace in _KERNELS})
    backends = sorted({call.delegate.backend for method in methods for call in method.delegate_calls})
    android = [_ANDROID_BACKENDS[name] for name in backends if name in _ANDROID_BACKENDS]
    android += [target for product, target in kernels if product == "kernels_torchao"]
    if _ANDROID_BACKENDS["VulkanBackend"] not in android:  # That one holds all that the plain library does.
        android.insert(0, _ANDROID_LIBRARY)
    ios = ["executorch", *["executorch_llm"] * (_RUNNER_METHOD in program.methods)]
    ios += [_IOS_BACKENDS[name] for name in backends if name in _IOS_BACKENDS]
    return Requirements(
        runtime=runtime,
        runtime_reason=reason,
        runtime_without_float16=max(runtime, "1.5") if computes_in_half else runtime,
        android=android,
        ios=[*ios, *(product for product, _ in kernels)],
        other_backends=[name for name in backends if name != XNNPACK_BACKEND],
        own_kernels=[name for name in operators if namespaces[name] not in _KERNELS],
        # ExecuTorch compiles these kernels with -march=armv8.2-a+dotprod.
        arm_cpu="armv8.2" if any(name.startswith(LLM_KERNELS) for name in operators) else "armv8",
        shared_state=shared_state(program),
        data_bytes=sum(_absent_weights(program, every_graph).values()),
    )


def shared_state(program: Program) -> list[str]:
    """The buffers that several methods use. On memory of its own, each would silently read its own copy."""
    names: dict[int, str] = {}
    users = collections.defaultdict(set)
    for method in program.methods.values():
        for value in method.used_values:
            if isinstance(value, Tensor) and value.shared_offset is not None:
                users[value.shared_offset].add(method.name)
                if value.buffer_name:
                    names[value.shared_offset] = value.buffer_name
    # Where a file names its buffers, the tensors without a name are none of the model's.
    names = names or {offset: f"the one at {offset}" for offset in users}
    return sorted(name for offset, name in names.items() if len(users[offset]) > 1)


def sharing_advice(buffers: list[str]) -> str:
    names = ", ".join(buffers[:3]) + f" and {len(buffers) - 3} more" * (len(buffers) > 3)
    return (
        f"The methods share the buffers {names}, so the app must build its C++ Module with share_memory_arenas "
        "(ExecuTorch 1.2 or later), and load every method before it calls one. Android's and iOS's Module classes "
        "cannot, and give wrong results with no error: for them, lower with --state passed."
    )


def absent_weights(program: Program, methods: Iterable[Method]) -> dict[str, int]:
    """The size of each weight of these methods that the file lacks, by its key in a .ptd file."""
    part = Program({method.name: method for method in methods}, program.named_data)
    return _absent_weights(part, [graph for method in part.methods.values() for graph in xnnpack_graphs(method)])


def _absent_weights(program: Program, graphs: list[Graph]) -> dict[str, int]:
    stored = (part for graph in graphs for value in graph.values.values() for part in value.stored)
    sizes = {part.key: part.size for part in stored if isinstance(part, Named) and part.key not in program.named_data}
    for value in (value for method in program.methods.values() for value in method.values):
        if isinstance(value, Tensor) and value.external_key is not None:
            sizes[value.external_key] = byte_size(value)
    return sizes


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.sizes) * _ELEMENT_SIZES[tensor.dtype]


def oldest_runtime(graphs: Iterable[Graph]) -> tuple[str, str]:
    """The oldest release that loads them all, and what they need of it."""
    return max((need for graph in graphs for need in _needs(graph)), default=(OLDEST_RUNTIME, ""))


def _needs(graph: Graph) -> Iterator[tuple[str, str]]:
    for node in graph.nodes:
        if node.op in _NODES_SINCE:
            yield _NODES_SINCE[node.op], f"the node {node.op.name}"
        source, *weights = (graph.values[value_id].datatype for value_id in node.inputs)
        if (
            node.op in CONVOLUTIONS
            and weights[0] is Datatype.FP16
            and (source is Datatype.FP16 or Datatype.FP32 in weights)
        ):
            yield "1.5", "a convolution with a float16 filter"
        elif node.op is Op.FullyConnected and graph.values[node.outputs[0]].datatype is Datatype.BF16:
            yield "1.5", "a linear with a bfloat16 result"


def _gives_int64(method: Method, graphs: list[Graph]) -> bool:
    calls = (call for call in method.delegate_calls if call.delegate.backend == XNNPACK_BACKEND)
    pairs = zip(calls, graphs, strict=True)
    results = (method.values[call.arguments[place]] for call, graph in pairs for place in graph.outputs)
    return any(isinstance(value, Tensor) and value.dtype == "int64" for value in results)


def _is_built_in(operator: str) -> bool:
    """Arithmetic on sizes, like all of `executorch_prim`, is part of the core runtime."""
    return operator.startswith(("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense"))
