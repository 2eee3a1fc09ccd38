"""From exported programs to the bytes of a .pte."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import name_of
from xnnlower.loading.pte_files import input_names_method
from xnnlower.loading.sizes import input_nodes
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.runtime.errors import LibraryError
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.stock import runtime as stock_runtime  # noqa: F401  (quantizing outside a delegate needs its kernels' schemas)
from xnnlower.support.errors import ToolError, failing_as


def partitioners(**options: Any) -> Callable[..., XnnpackPartitioner]:
    """What makes a partitioner for each lowering. A bad option is told now, before the model loads."""
    try:
        XnnpackPartitioner(**options)
        if options.get("tune"):
            ThreadPool(options.get("threads", 1)).close()
    except (ValueError, LibraryError) as error:
        raise ToolError(str(error)) from None
    return functools.partial(XnnpackPartitioner, **options)


def to_edge(programs: ExportedProgram | Mapping[str, ExportedProgram], partitioner: Partitioner) -> EdgeProgramManager:
    methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    names = {input_names_method(name): [node.name for node in input_nodes(each)] for name, each in methods.items()}
    # With gradients on, torch refuses to trace a buffer that was written with a value that has one.
    with failing_as("lowering failed"), torch.no_grad():
        return to_edge_transform_and_lower(
            methods,
            partitioner=[partitioner],
            constant_methods={method: inputs for method, inputs in names.items() if inputs},
            # An operator outside the core set is better told as a missing kernel, with its line, than as a stack trace.
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )


def to_bytes(edge: EdgeProgramManager) -> bytes:
    programs = [edge.exported_program(name) for name in edge.methods]
    shares_state = len(programs) > 1 and any(program.graph_signature.buffers_to_mutate for program in programs)
    config = ExecutorchBackendConfig(
        # By default ExecuTorch leaves out the initial values of the buffers that a model writes to.
        passes=[InitializedMutableBufferPass([""])],
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=shares_state),
        emit_mutable_buffer_names=shares_state,
        run_reinplace_pass=all(map(_may_write_in_place, programs)),
    )
    with failing_as("ExecuTorch could not write the program"), torch.no_grad():
        return edge.to_executorch(config).buffer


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
