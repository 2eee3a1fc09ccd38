"""Powers and roots of a dynamic size, as in `x * length**-0.5`. ExecuTorch takes those only of tensors."""

import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import value_of
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in

DECOMPOSED = ("rsub",)
_POWERS: dict[Any, Any] = {operator.pow: torch.pow, torch._sym_sqrt: torch.sqrt}  # type: ignore[attr-defined]
_ON_TENSORS = {
    **_POWERS,
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    torch.sym_float: torch.clone,
}
_READERS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(node.target in _POWERS for node in calls_in(program))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    found = [node for node in calls_in(program) if node.target in _READERS and value_of(node).is_floating_point()]
    found = [node for node in found if any(map(_has_power, node.all_input_nodes))]
    for node in found:
        dtype = value_of(node).dtype
        # Beside a tensor with axes, a wider scalar leaves the result's type as it is.
        dtype = torch.promote_types(dtype, torch.float32) if value_of(node).dim() else dtype
        with node.graph.inserting_before(node):
            for number in filter(_has_power, node.all_input_nodes):
                exact = _as_tensor(number)
                node.replace_input_with(number, node.graph.call_function(aten.to.dtype, (exact, dtype)))
    return bool(found)


def _has_power(node: fx.Node) -> bool:
    return node.target in _POWERS or (node.target in _ON_TENSORS and any(map(_has_power, node.all_input_nodes)))


def _as_tensor(number: fx.Node) -> fx.Node:
    """In float64, as Python computes it."""
    if number.target in _ON_TENSORS:
        return number.graph.call_function(_ON_TENSORS[number.target], fx.map_arg(number.args, _as_tensor))
    return number.graph.call_function(aten.scalar_tensor.default, (number,), {"dtype": torch.float64})
