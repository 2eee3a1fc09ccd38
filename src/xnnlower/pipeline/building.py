"""From exported programs to the bytes of a .pte."""

import collections
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.memory_planning import MemoryPlanningAlgorithmSuite, get_graph_output_tensors
from executorch.exir.passes import MemoryPlanningPass
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import name_of
from xnnlower.loading.programs import has_loadable_layout
from xnnlower.loading.pte_files import (
    INITIAL_STATE_METHOD,
    STATE_NAMES_METHOD,
    borrowing_method,
    input_names_method,
    state_names_method,
)
from xnnlower.loading.sizes import input_nodes
from xnnlower.loading.state import first_values
from xnnlower.loading.tags import tagged_weights
from xnnlower.partitioner.counted import UnboundedSizeWarning
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.partitioner.report import FallbackWarning
from xnnlower.runtime.errors import LibraryError
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.serialization.sharing import share_constants_with_delegates
from xnnlower.stock import runtime as stock_runtime  # noqa: F401  (quantizing outside a delegate needs its kernels' schemas)
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.emitted import serialized, stored_bytes
from xnnlower.support.errors import ToolError, failing_as


def partitioners(**options: Any) -> Callable[..., XnnpackPartitioner]:
    """What makes a partitioner for each lowering. A bad option is told now, before the model loads."""
    try:
        XnnpackPartitioner(**options)
        if options.get("tune"):
            ThreadPool(options.get("threads") or 1).close()
    except (ValueError, LibraryError) as error:
        raise ToolError(str(error)) from None
    return functools.partial(XnnpackPartitioner, **options)


def to_edge(
    programs: ExportedProgram | Mapping[str, ExportedProgram],
    partitioner: Partitioner,
    constant_methods: Mapping[str, Any] | None = None,
) -> EdgeProgramManager:
    methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    names = {input_names_method(name): [node.name for node in input_nodes(each)] for name, each in methods.items()}
    constants = {**names, **(constant_methods or {})}
    is_initial = state_names_method(INITIAL_STATE_METHOD) in constants
    computing = [name for name in methods if not (is_initial and name == INITIAL_STATE_METHOD)]
    # With gradients on, torch refuses to trace a buffer that was written with a value that has one.
    with failing_as("lowering failed"), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", UnboundedSizeWarning)
        warnings.simplefilter("ignore", FallbackWarning)  # The explanation has these.
        return to_edge_transform_and_lower(
            methods,
            partitioner={name: [partitioner] for name in computing},
            constant_methods={method: values for method, values in constants.items() if values != []},
            # An operator outside the core set is better told as a missing kernel, with its line, than as a stack trace.
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )


def to_bytes(edge: EdgeProgramManager) -> bytes:
    """One file with all the weights, whatever their tags say."""
    return b"".join(to_pieces(edge))


def to_pieces(edge: EdgeProgramManager) -> Sequence[bytes | memoryview]:
    """What `to_bytes` joins, which takes as much memory again."""
    return _written(edge, None)[0]


def to_bundle(edge: EdgeProgramManager) -> Bundle:
    """Each tagged weight goes to the .ptd file of its tag."""
    weights = (pair for name in edge.methods for pair in tagged_weights(edge.exported_program(name)))
    pieces, data = _written(edge, {_as_emitted(tensor): tag for tensor, tag in weights})
    return Bundle(b"".join(pieces), {f"{tag.removesuffix('.ptd')}.ptd": file for tag, file in data.items()})


def _as_emitted(tensor: torch.Tensor) -> bytes:
    return stored_bytes(tensor, tensor.dim_order() if has_loadable_layout(tensor) else range(tensor.dim()))


def _written(
    edge: EdgeProgramManager, tags: Mapping[bytes, str] | None
) -> tuple[Sequence[bytes | memoryview], dict[str, bytes]]:
    programs = [edge.exported_program(name) for name in sorted(edge.methods)]
    written = {name for program in programs for name in program.graph_signature.buffers_to_mutate.values()}
    state = first_values(programs, written)
    passes_state = any(name.startswith(STATE_NAMES_METHOD) for name in edge.config_methods)
    borrowing = {name for name in edge.methods if borrowing_method(name) in edge.config_methods}

    holders = collections.Counter(name for program in programs for name in program.graph_signature.buffers)
    shares = any(holders[name] > 1 for name in state) and not borrowing

    def planning(method: str | None) -> MemoryPlanningPass:
        return MemoryPlanningPass(
            _with_results_apart if passes_state else None,
            alloc_graph_input=method not in borrowing,
            share_mutable_buffers=shares,
        )

    config = ExecutorchBackendConfig(
        memory_planning_pass=planning(None) if not borrowing else {name: planning(name) for name in edge.methods},
        emit_mutable_buffer_names=True,
        run_reinplace_pass=all(map(_may_write_in_place, programs)),
    )
    # torch picks oneDNN for a convolution by its size, and tracing that choice would lower a dynamic axis's bound.
    one_choice = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
    with failing_as("ExecuTorch could not write the program"), torch.no_grad(), one_choice, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # That it has no first value, which it gets next.
        pte, data = serialized(edge.to_executorch(config), state, tags, shares)
    return share_constants_with_delegates(pte), data


def _with_results_apart(alignment: int, specs: Collection[Any], module: fx.GraphModule, *rest: Any) -> list[int]:
    """An app hands back a result where it lies, so setting another input must not overwrite it."""
    for spec in get_graph_output_tensors(module.graph.nodes).intersection(specs):
        spec.lifetime[0] = 0
    return MemoryPlanningAlgorithmSuite()(alignment, specs, module, *rest)


def _may_write_in_place(program: ExportedProgram) -> bool:
    """Whether ExecuTorch may put new entries straight into a cache, which spares two copies of it at each call.

    It does so for every `index_put`, and does not see that a view shares its memory with another tensor.
    """
    signature = program.graph_signature
    state = {
        name for name, buffer in signature.inputs_to_buffers.items() if buffer in signature.buffers_to_mutate.values()
    }
    for node in program.graph.nodes:
        if name_of(node) == "aten.index_put.default":
            cache = node.all_input_nodes[0]
            if cache.name not in state or any(name_of(user) == "aten.view_copy.default" for user in cache.users):
                return False
            state.add(node.name)
    return True
