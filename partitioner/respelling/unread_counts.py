"""Drops a count that no result depends on. Only the checks of its bounds keep it, which ExecuTorch puts in no file.

As it cuts a delegate out, ExecuTorch may sort such a dead end after the graph's output, and then fails.
"""

from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import operator_of, tensors_of
from xnnlower.partitioner.planning import Policy

DECOMPOSED = ()
_CHECKS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return bool(_dead_checks(program.graph))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    checks = _dead_checks(program.graph)
    for check in checks:
        program.graph.erase_node(check)
    program.graph.eliminate_dead_code()
    return bool(checks)


def _dead_checks(graph: fx.Graph) -> list[fx.Node]:
    checks = [node for node in graph.nodes if operator_of(node) in _CHECKS]
    read: set[fx.Node] = set()
    for node in reversed(graph.nodes) if checks else ():
        if node in read or (node.is_impure() and operator_of(node) not in _CHECKS):
            read.update([node, *node.all_input_nodes])

    def needs_unread_tensor(node: fx.Node) -> bool:
        return node not in read and (bool(tensors_of(node)) or any(map(needs_unread_tensor, node.all_input_nodes)))

    return list(filter(needs_unread_tensor, checks))
