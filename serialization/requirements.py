"""What an app must have to load a file: a release of ExecuTorch, and libraries of kernels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.graph import BINARY, CONVOLUTIONS, POOLINGS, UNARY, WEIGHTED, Datatype, Graph, Op
from xnnlower.serialization.program import XNNPACK_BACKEND, Method, Program, Tensor

OLDEST_RUNTIME = "1.0"
INT64_RESULTS = "1.4.1"  # The oldest release that is known not to crash on a delegate's int64 result.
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
LLM_KERNELS = "llama::"  # How the names of the operators for language models begin.


@dataclass(frozen=True)
class Requirements:
    runtime: str  # The oldest release that loads the delegates.
    runtime_reason: str  # What the release before it lacks.
    runtime_without_float16: str  # The same, on a CPU without float16 arithmetic, such as the Cortex-A53.
    android: list[str]  # The library from Maven, and any CMake target that it does not contain.
    ios: list[str]  # Products of the Swift package.


def requirements_of(program: Program) -> Requirements:
    methods = program.methods.values()
    delegates = [call.delegate for method in methods for call in method.delegate_calls]
    graphs = [read_blob(delegate.blob) for delegate in delegates if delegate.backend == XNNPACK_BACKEND]
    runtime, reason = oldest_runtime(graphs)
    if any(map(_gives_int64, methods)):
        runtime, reason = max((runtime, reason), (INT64_RESULTS, "an int64 result"))
    computes_in_half = any(
        node.op in ARITHMETIC and graph.values[node.outputs[0]].datatype is Datatype.FP16
        for graph in graphs
        for node in graph.nodes
    )
    namespaces = {name.partition("::")[0] for method in methods for name in method.operators if not _is_built_in(name)}
    kernels = sorted({_KERNELS[namespace] for namespace in namespaces & _KERNELS.keys()})
    return Requirements(
        runtime=runtime,
        runtime_reason=reason,
        runtime_without_float16=max(runtime, "1.5") if computes_in_half else runtime,
        android=[_ANDROID_LIBRARY, *(target for product, target in kernels if product == "kernels_torchao")],
        ios=["executorch", *["backend_xnnpack"] * bool(graphs), *(product for product, _ in kernels)],
    )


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


def _gives_int64(method: Method) -> bool:
    calls = (call for call in method.delegate_calls if call.delegate.backend == XNNPACK_BACKEND)
    results = (method.values[call.arguments[i]] for call in calls for i in read_blob(call.delegate.blob).outputs)
    return any(isinstance(value, Tensor) and value.dtype == "int64" for value in results)


def _is_built_in(operator: str) -> bool:
    """Arithmetic on sizes, like all of `executorch_prim`, is part of the core runtime."""
    return operator.startswith(("aten::sym_", "aten::_local_scalar_dense"))
