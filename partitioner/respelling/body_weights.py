"""Moves the weights of the layers in a branch or loop into its body, where a delegate can pack them.

As its operands they would be run-time inputs: no convolution takes those, and a linear packs them at each call.
"""

from collections.abc import Mapping

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.bodies import DELEGABLE, bodies_of, passed_on
from xnnlower.backend.reading.constants import Constants, stored_tensors
from xnnlower.backend.reading.stand_ins import STORED_WEIGHT, naming
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in, lowers_alone
from xnnlower.partitioner.state import shared_state

# By how their names begin. Only their decomposed forms have a config, to tell whether they will be delegated.
DECOMPOSED = ("conv1d", "conv2d", "conv3d", "conv_transpose", "batch_norm", "layer_norm", "group_norm")
_LAYERS = Trait.WEIGHTED | Trait.NOISY


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(stored_tensors(program)) and any(node.target in DELEGABLE for node in calls_in(program))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    constants, state = policy.constants(program), shared_state(program, traces=True)
    stored = {x: tensor for x, _, tensor in stored_tensors(program) if x in constants and x not in state}
    return _move_into_bodies(program.graph_module, stored, constants, policy)


def _move_into_bodies(
    module: fx.GraphModule, stored: Mapping[fx.Node, torch.Tensor], constants: Constants, policy: Policy
) -> bool:
    has_changed = False
    for node in [node for node in module.graph.nodes if node.target in DELEGABLE]:
        operands, bodies = passed_on(node), bodies_of(node)
        slots = [_last_placeholders(body, len(operands)) for body in bodies]
        for body, placeholders in zip(bodies, slots, strict=True):
            inner = {slot: stored[x] for slot, x in zip(placeholders, operands, strict=True) if x in stored}
            constants.extend(body.graph, inner)
            has_changed |= _move_into_bodies(body, inner, constants, policy)
            # A stand-in has no kernel, so it is only for readers that are sure to be delegated.
            moves = [(slot, x) for slot in inner for x in slot.users if _feeds_only_layers(x, constants, policy)]
            for slot, reader in moves:
                with body.graph.inserting_before(reader):
                    weight = body.graph.call_function(STORED_WEIGHT, naming(inner[slot]))
                weight.meta = {**reader.meta, "val": slot.meta["val"]}
                reader.replace_input_with(slot, weight)
            has_changed |= bool(moves)
        # What the branch no longer reads is then left out of the file.
        unread = [i for i, x in enumerate(operands) if x in stored and not any(each[i].users for each in slots)]
        node.update_arg(len(node.args) - 1, tuple(x for i, x in enumerate(operands) if i not in unread))
        for body, placeholders in zip(bodies, slots, strict=True):
            for i in unread:
                body.graph.erase_node(placeholders[i])
            body.recompile()
    module.recompile()
    return has_changed


def _last_placeholders(body: fx.GraphModule, count: int) -> list[fx.Node]:
    placeholders = body.graph.find_nodes(op="placeholder")
    return placeholders[len(placeholders) - count :]


def _feeds_only_layers(node: fx.Node, constants: Constants, policy: Policy) -> bool:
    if node in constants:
        return len(node.users) == 1 and _feeds_only_layers(next(iter(node.users)), constants, policy)
    return has_trait(node, _LAYERS) and lowers_alone(node, constants, policy)
