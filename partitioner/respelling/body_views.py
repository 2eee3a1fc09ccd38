"""Copies what a branch or loop is given before its body views it.

ExecuTorch places such a view on memory that it planned for the body's input, and then passes the operand elsewhere.
The view would read what happens to lie there. In a delegate the copy costs nothing.
"""

from collections.abc import Iterator

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.bodies import with_bodies
from xnnlower.backend.reading.calls import value_of
from xnnlower.partitioner.planning import Policy

DECOMPOSED = ()


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(_viewed(program))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    pairs = list(_viewed(program))
    for given, reader in pairs:
        with reader.graph.inserting_before(reader):
            copy = reader.graph.call_function(aten.clone.default, (given,))
        copy.meta = {**reader.meta, "val": value_of(given).clone()}
        reader.replace_input_with(given, copy)
    return bool(pairs)


def _viewed(program: ExportedProgram) -> Iterator[tuple[fx.Node, fx.Node]]:
    _, *bodies = with_bodies(program.graph_module, delegable_only=True)
    for given in (node for body in bodies for node in body.graph.find_nodes(op="placeholder")):
        if isinstance(value_of(given), torch.Tensor):
            yield from ((given, reader) for reader in given.users if _may_view(reader))


def _may_view(node: fx.Node) -> bool:
    """What is not a core operator is yet to be decomposed, often into views."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return False
    return node.target is aten.view.default or torch.Tag.core not in node.target.tags
