"""Copies each branch's results, and makes the next branch or loop wait for the copies, which it could overwrite."""

import itertools

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.bodies import bodies_of, passed_on, with_bodies
from xnnlower.backend.reading.calls import tensors_of
from xnnlower.partitioner.branch_order import contenders, is_branch
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.respelling.editing import call_after

DECOMPOSED = ()


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(contenders(module.graph) for module in with_bodies(program.graph_module))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for module in with_bodies(program.graph_module):
            for first, second in itertools.pairwise(contenders(module.graph)):
                for item in [item for item in first.users if tensors_of(item)]:
                    _pass_unread(_copied(item) if is_branch(first) else item, second)
            module.recompile()
    return True


def _copied(node: fx.Node) -> fx.Node:
    copy = call_after(node, torch.ops.aten.clone.default, node)
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy


def _pass_unread(operand: fx.Node, flow: fx.Node) -> None:
    if operand in flow.all_input_nodes:
        return
    flow.update_arg(len(flow.args) - 1, (*passed_on(flow), operand))
    for body in bodies_of(flow):
        with body.graph.inserting_before(next(node for node in body.graph.nodes if node.op != "placeholder")):
            body.graph.placeholder(f"after_{operand.name}").meta["val"] = operand.meta["val"]
        body.recompile()
