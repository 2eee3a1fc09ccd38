"""Concatenates the columns of rows that are counted at run time, of which there may be none.

The runtime's `cat` leaves empty operands out of the joined axis's length. So each is joined with one more row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, operator_of, value_of
from xnnlower.partitioner.counted import may_be_zero
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.editing import Substitution, spell_as

DECOMPOSED = ("concat", "stack", "hstack", "vstack", "dstack", "column_stack", "row_stack")


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    others = (node for node in calls_in(program) if operator_of(node).startswith(DECOMPOSED))
    return _CATS.is_needed(program, policy) or any(may_be_zero(value_of(node).numel()) for node in others)


def _respell(node: fx.Node) -> None:
    given = arguments_of(node)
    spell_as(node, _joined, given["tensors"], given["dim"], _empty_axes(node))


def _empty_axes(node: fx.Node) -> list[int]:
    if node.target is not aten.cat.default:
        return []
    shape = value_of(node).shape
    joined = arguments_of(node)["dim"] % len(shape)
    return [axis for axis, size in enumerate(shape) if axis != joined and may_be_zero(size)]


def _joined(parts: Sequence[Tensor], axis: int, empty_axes: Sequence[int]) -> Tensor:
    rank = max(part.dim() for part in parts)
    padding = [amount for other in reversed(range(rank)) for amount in (int(other in empty_axes), 0)]
    # torch ignores an empty vector among parts of any rank.
    result = torch.cat([aten.constant_pad_nd(part, padding) for part in parts if part.dim() == rank], axis)
    for other in empty_axes:
        result = aten.slice(result, other, 1)
    return result.contiguous()


_CATS = Substitution(lambda node: bool(_empty_axes(node)), _respell)
edit = _CATS.edit
