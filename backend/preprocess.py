"""The backend that ExecuTorch calls for each partition."""

from __future__ import annotations

import functools
from typing import Any

from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from xnnlower.backend import operators  # noqa: F401  (registers the configs)
from xnnlower.backend.constants import Constants
from xnnlower.backend.emitter import Emitter
from xnnlower.backend.encoding import Encoded, encode
from xnnlower.backend.options import PLACEMENT, Options
from xnnlower.backend.passes.pipeline import run_passes
from xnnlower.serialization.blob import write_blob
from xnnlower.serialization.verify import verify, verify_constant_lifetimes

_ALIGNMENT = 16


class XnnlowerBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(cls, edge_program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
        # Nothing here changes the program, so its weights need no copy.
        return edge_program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        encoded = compile_program(edge_program)
        verify(encoded.graph)
        verify_constant_lifetimes(encoded.graph)
        store = NamedDataStore()
        for key, (data, external_tag) in encoded.named_data.items():
            store.add_named_data(key, data, _ALIGNMENT, external_tag)
        return PreprocessResult(write_blob(encoded.graph), encoded.debug_handles, store.get_named_data_store_output())


def compile_program(program: ExportedProgram) -> Encoded:
    graph, constants = program.graph, Constants(program)
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in constants]
    emitter = Emitter(constants, inputs)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in sorted(calls, key=lambda node: node.meta[PLACEMENT].position):
        emitter.emit(node)
    options: Options = calls[0].meta[PLACEMENT].options
    tuner = None
    if options.tuning:
        from xnnlower.backend.tuning.tuner import tune  # Only tuning needs our runtime.

        tuner = functools.partial(tune, tuning=options.tuning)
    outputs = [emitter.output(node) for node in graph.output_node().args[0]]
    return encode(run_passes(outputs, emitter.inputs, options.optimize, tuner), len(inputs), options.source_map)


class _BackendId(str):
    """Spelled as the id that the stock runtime knows, but equal to our class's name.

    ExecuTorch finds a backend by comparing its id with class names, and writes the same id into the file. A second
    class called XnnpackBackend would collide with the stock one, which loads whenever its quantizer does.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendId) or other == XnnlowerBackend.__name__

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(XnnlowerBackend.__name__)


BACKEND_ID = _BackendId("XnnpackBackend")
