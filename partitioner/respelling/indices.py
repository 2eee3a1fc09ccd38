"""Where int64 may not leave a delegate, indices leave as int32, and are widened outside."""

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import Call, Trait, aten, config_of
from xnnlower.backend.reading.bodies import with_bodies
from xnnlower.backend.reading.calls import is_item, item_of, value_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.editing import call_after

DECOMPOSED = ()


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return not policy.context.target.gives_int64 and bool(_indices(program, policy))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    """The new nodes are plain operators, which need no tracing."""
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node in _indices(program, policy):
            narrow = call_after(node, aten._to_copy.default, node, dtype=torch.int32)
            # A running sum of one term widens it in a third of the time that the runtime takes for a cast.
            term = call_after(narrow, aten.unsqueeze.default, narrow, 0)
            total = call_after(term, aten.cumsum.default, term, 0)
            wide = call_after(total, aten.squeeze.dim, total, 0)
            node.replace_all_uses_with(wide)
            narrow.update_arg(0, node)
    for module in with_bodies(program.graph_module):
        module.recompile()
    return False


def _indices(program: ExportedProgram, policy: Policy) -> list[fx.Node]:
    read = [node for node in calls_in(program) if getattr(value_of(node), "dtype", None) == torch.int64 and node.users]
    if not read:
        return []
    constants = policy.constants(program)
    return [node for node in read if _is_worth_delegating(item_of(node)[0] if is_item(node) else node, constants)]


def _is_worth_delegating(node: fx.Node, constants: Constants) -> bool:
    config = config_of(node)
    if node.target is not aten.max_pool1d_with_indices.default:
        if config is None or Trait.INDEX_RESULT not in config.traits:
            return False
        if not all(constraint.holds(Call(node, constants)) for constraint in config.constraints):
            return False
    return node not in constants and value_of(node.all_input_nodes[0]).is_floating_point()
