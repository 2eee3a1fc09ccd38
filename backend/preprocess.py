"""The backend that ExecuTorch calls for each partition."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from xnnlower.backend import insides, operators  # noqa: F401  (registers the configs)
from xnnlower.backend.context import PLACEMENT, Context
from xnnlower.backend.facts import FACTS, facts_of
from xnnlower.backend.frontend.emitter import Emitter
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.weights import SMALL
from xnnlower.backend.output.encoding import Encoded, encode
from xnnlower.backend.passes.stages import Job, lowered
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.tuning.measuring import Tuner
from xnnlower.serialization.blob import write_blob
from xnnlower.serialization.graph import Inline
from xnnlower.serialization.requirements import oldest_runtime
from xnnlower.serialization.verify import verify_for_writing

# Folding into shared weights may make the file this much larger.
_WORTH_FOLDING = 1.05


class XnnlowerBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(cls, edge_program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
        # Nothing here changes the program, so its weights need no copy.
        return edge_program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return _written(compile_program(edge_program, Context.of(compile_specs)))

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: dict[str, list[ExportedProgram]], compile_specs: Any
    ) -> dict[str, list[PreprocessResult]]:
        programs = [program for of_method in edge_programs.values() for program in of_method]
        contexts = [Context.of(specs) for method in edge_programs for specs in compile_specs[method]]
        results = map(_written, _compile_together(programs, contexts))
        return {method: [next(results) for _ in programs] for method, programs in edge_programs.items()}


def _written(encoded: Encoded) -> PreprocessResult:
    return PreprocessResult(write_blob(encoded.graph), encoded.debug_handles, insides.named_data(encoded.named_data))


def _compile_together(programs: list[ExportedProgram], contexts: list[Context]) -> list[Encoded]:
    """Delegates that share a weight mostly fold the same things into it. Where they don't, it is left as it is."""
    addresses = list(map(_weight_addresses, programs))
    uses = collections.Counter(address for weights in addresses for address in weights)
    shared = [address for address, count in uses.items() if count > 1]
    folded = list(map(compile_program, programs, contexts))
    if not shared:
        return folded
    untouched = [
        compile_program(program, context, shared) if weights.intersection(shared) else encoded
        for program, context, weights, encoded in zip(programs, contexts, addresses, folded, strict=True)
    ]
    return untouched if _footprint(folded) > _WORTH_FOLDING * _footprint(untouched) else folded


def _weight_addresses(program: ExportedProgram) -> set[int]:
    tensors = (*program.state_dict.values(), *program.constants.values())
    return {tensor.data_ptr() for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.numel() > SMALL}


def _footprint(delegates: list[Encoded]) -> int:
    """Bytes of weights. Inline ones count twice, since delegates cannot share their packed form either."""
    named = {stored.data for encoded in delegates for stored in encoded.named_data.values()}
    constants = (value.constant for encoded in delegates for value in encoded.graph.values.values())
    return sum(map(len, named)) + 2 * sum(constant.size for constant in constants if isinstance(constant, Inline))


def compile_program(program: ExportedProgram, context: Context, shared: Collection[int] = ()) -> Encoded:
    """The whole way for one delegate: read the FX graph, run the visitors, rewrite their graph, and encode it."""
    graph, constants = program.graph, Constants(program)
    insides.check_labels(graph, FACTS)
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in constants]
    emitter = Emitter(constants, inputs)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for node in sorted(calls, key=lambda node: node.meta[PLACEMENT].position):
        emitter.emit(node)
    results = graph.output_node().args[0]
    tuner = Tuner(context, calls[0].meta[PLACEMENT]) if context.options.tuned_threads else None

    def write(outputs: Sequence[Node]) -> Encoded:
        encoded = encode(outputs, len(inputs), context.options.source_map, may_inline=not shared)
        verify_for_writing(encoded.graph)
        needed, reason = oldest_runtime([encoded.graph])
        assert context.target.has_runtime(needed), f"{reason} needs ExecuTorch {needed}"
        return encoded

    needs = [facts_of(node).needs for node in results]
    job = Job(context, emitter.inputs, needs, [*shared, *constants.looked_up_addresses()], tuner)
    return lowered(list(map(emitter.output, results)), job, write)
