"""Buffers that some method of the program writes. They are no constants, even to a method that only reads them."""

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from xnnlower.backend.insides import methods_being_lowered
from xnnlower.backend.reading.constants import stored_tensors


def shared_state(program: ExportedProgram, traces: bool = False) -> set[fx.Node]:
    """The program's placeholders for them.

    Until ExecuTorch has traced a method, it writes in place and its signature does not say so. `traces` finds that too.
    """
    buffers = set(program.graph_signature.buffers)
    methods = methods_being_lowered()
    if traces and len(methods) > 1:
        methods = [method.run_decompositions({}) for method in methods if buffers & set(method.graph_signature.buffers)]
    specs = (spec for method in methods for spec in method.graph_signature.output_specs)
    written = {spec.target for spec in specs if spec.kind is not OutputKind.USER_OUTPUT}
    return {node for node, name, _ in stored_tensors(program) if name in written}
