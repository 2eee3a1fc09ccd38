"""Marks on a program's weights that say how to store them: in which .ptd file, and whether with their own bytes."""

import copy
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import location_of, module_of, operator_of
from xnnlower.backend.reading.constants import EXTERNAL_TAG, LOOKED_UP, marks_of, stored_tensors

_LOOKUPS = ("embedding", "index", "gather", "take")


def tagged_weights(program: ExportedProgram) -> Iterator[tuple[torch.Tensor, str]]:
    return ((tensor, tag) for node, _, tensor in stored_tensors(program) if (tag := marks_of(node).get(EXTERNAL_TAG)))


def with_storage_marks(
    programs: Mapping[str, ExportedProgram], originals: Mapping[str, ExportedProgram], default_tag: str | None
) -> dict[str, ExportedProgram]:
    """Exporting again drops the originals' tags. A weight that quantizing has made gets the tag of its layer."""
    tables = _tied_tables(programs.values())
    marked = {}
    for method, program in programs.items():
        before = [
            (x, name, marks_of(x).get(EXTERNAL_TAG)) for x, name, _ in stored_tensors(originals.get(method, program))
        ]
        by_name = {name: tag for _, name, tag in before}
        by_layer = {_layer(user): tag for node, _, tag in before if tag for user in node.users}
        marked[method] = _with_own_graph(program) if tables or by_layer or default_tag else program
        for node, name, tensor in stored_tensors(marked[method]):
            tags = [by_name[name]] if name in by_name else [by_layer.get(_layer(user)) for user in node.users]
            tag = next(filter(None, tags), default_tag) if tensor.dim() else None  # A lone number is more like code.
            marks = {EXTERNAL_TAG: tag, LOOKED_UP: tensor.data_ptr() in tables}
            if any(marks.values()):
                node.meta["custom"] = {**marks_of(node), **marks}
    return marked


def _tied_tables(programs: Iterable[ExportedProgram]) -> set[int]:
    """The addresses of the weights that a lookup reads, and something else too."""
    looked_up, others = set[int](), set[int]()
    for node, _, tensor in (weight for program in programs for weight in stored_tensors(program)):
        for user in node.users:
            is_lookup = operator_of(user).startswith(_LOOKUPS) and user.args[0] is node
            (looked_up if is_lookup else others).add(tensor.data_ptr())
    return looked_up & others


def _layer(node: fx.Node) -> object:
    return module_of(node), location_of(node)


def _with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """It shares the weights."""
    graph = copy.deepcopy(program.graph)
    for new, old in zip(graph.nodes, program.graph.nodes, strict=True):
        new.name = old.name  # A copy renames those such as `input`, by which the signature goes.
    return ExportedProgram(
        program.graph_module,
        graph,
        copy.deepcopy(program.graph_signature),
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        program.constants,
        verifiers=program.verifiers,
    )
