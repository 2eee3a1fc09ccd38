"""All respellings, in as few tracings of the program as they allow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.backend.errors import warn_of_fault
from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.bodies import with_bodies
from xnnlower.backend.reading.calls import tensors_of
from xnnlower.backend.reading.stand_ins import EMPTY_AS_ZEROS, SPLITS_AS_SLICES, STAND_INS
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import always_delegated, calls_in
from xnnlower.partitioner.respelling import (
    body_views,
    body_weights,
    bounds,
    branch_results,
    circular_padding,
    complex_numbers,
    empty_joins,
    empty_rows,
    experts,
    indices,
    integer_products,
    picking,
    recurrences,
    regions,
    size_powers,
    sorting,
    suppression,
    unread_counts,
)

# Each says whether it is needed, and what to decompose first. Its edit returns whether the copy must be traced again.
# A round sees what the rounds before it have made.
_ROUNDS = (
    (unread_counts, bounds),
    (experts, picking, sorting, size_powers, *(each.SUBSTITUTION for each in (suppression, regions, circular_padding))),
    (empty_joins,),
    (empty_rows,),
    (complex_numbers, integer_products, body_weights, branch_results, body_views, indices),
)


def respelled(program: ExportedProgram, policy: Policy) -> ExportedProgram:
    """The program itself, if it needs nothing or if we fail."""
    result = program
    try:
        if table := recurrences.decompositions(program):
            result = program.run_decompositions(table)
        for modules in _ROUNDS:
            result = _after_round(result, modules, policy, is_copy=result is not program)
    except Exception as error:
        warn_of_fault("The program is lowered as it is spelled, and more of it may stay outside", error)
        return program
    if result is not program:
        _detach_weights(result)
    return result


def _detach_weights(program: ExportedProgram) -> None:
    """Each of ExecuTorch's passes would trace a loop's gradients too, in threads that may abort a forked process."""
    if program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan):
        for node in program.graph.find_nodes(op="placeholder"):
            if getattr(node.meta.get("val"), "requires_grad", False):
                node.meta = {**node.meta, "val": node.meta["val"].detach()}


def _after_round(program: ExportedProgram, modules: Sequence[Any], policy: Policy, is_copy: bool) -> ExportedProgram:
    table = _stand_ins(program, policy) if modules is _ROUNDS[-1] else {}
    edits = [module for module in modules if module.is_needed(program, policy)]
    if not (table or edits):
        return program
    if names := tuple(name for module in edits for name in module.DECOMPOSED):
        table |= {
            op: rule for op, rule in torch.export.default_decompositions().items() if op._opname.startswith(names)
        }
    # This also makes the copy, and leaves no operator that works in place.
    is_ready = is_copy and not any(node.target in table for node in calls_in(program))
    copy = program if is_ready else program.run_decompositions(table)
    changes = [module.edit(copy, policy) for module in edits]
    for module in with_bodies(copy.graph_module):
        module.recompile()
    return copy.run_decompositions({}) if any(changes) else copy


def _stand_ins(program: ExportedProgram, policy: Policy) -> dict[Any, Any]:
    """For the operators that ExecuTorch's checks mishandle."""
    table: dict[Any, Any] = {target: STAND_INS[target] for target in always_delegated(program, set(STAND_INS), policy)}
    splits = (node for node in calls_in(program) if node.target in (aten.chunk.default, *SPLITS_AS_SLICES))
    if any(isinstance(tensors_of(node)[0].shape[0], torch.SymInt) for node in splits):
        table |= SPLITS_AS_SLICES
    empties = (node for node in calls_in(program) if node.target in EMPTY_AS_ZEROS)
    if any(node.target is aten.empty_like.default or has_free_symbols(tensors_of(node)) for node in empties):
        table |= EMPTY_AS_ZEROS
    return table
