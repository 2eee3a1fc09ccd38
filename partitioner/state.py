"""Buffers that some method of the program writes. They are no constants, even to a method that only reads them."""

import inspect

from executorch.exir.backend.backend_api import MethodProgramsPartitionerSpec
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind


def shared_state(program: ExportedProgram) -> set[fx.Node]:
    """The program's placeholders for them."""
    specs = (spec for method in _methods_being_lowered() for spec in method.graph_signature.output_specs)
    written = {spec.target for spec in specs if spec.kind is not OutputKind.USER_OUTPUT} - {None}
    names = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target in written}
    return {node for node in program.graph.find_nodes(op="placeholder") if node.name in names}


def _methods_being_lowered() -> list[ExportedProgram]:
    """ExecuTorch shows a partitioner one method at a time, and the reader may come first. Its caller has them all."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == MethodProgramsPartitionerSpec.__module__:
            for value in frame.f_locals.values():
                if isinstance(value, MethodProgramsPartitionerSpec):
                    return list(value.method_to_edge_program.values())
        frame = frame.f_back
    return []
