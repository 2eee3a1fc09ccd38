"""`sort` and `argsort`, for which the runtime has no kernel. It has only `topk`, which orders ties as it likes."""

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, tensors_of
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.editing import spell_as

DECOMPOSED = ("argsort", "msort")
_SPELLINGS = (aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable, aten.msort.default)


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return bool(_sorts(program, policy))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    found = _sorts(program, policy)
    for node in found:
        given = arguments_of(node)
        spell_as(node, stably_sorted, given["x"], given["dim"], given["descending"])
    return bool(found)


def _sorts(program: ExportedProgram, policy: Policy) -> list[fx.Node]:
    calls = [node for node in calls_in(program) if node.target in _SPELLINGS and tensors_of(node)[0].dim()]
    constants = policy.constants(program) if calls else ()
    return [node for node in calls if node not in constants]


def stably_sorted(x: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The values and their places. NaN is the greatest."""
    rows = (x.long() if x.dtype == torch.bool else x).movedim(axis, -1).contiguous()
    count = rows.shape[-1]
    values, order = rows.topk(count, largest=descending)
    previous = aten.constant_pad_nd(values, [1, 0])[..., :count]
    is_new = values != previous
    if x.is_floating_point():
        is_new = is_new & ((values == values) | (previous == previous))
    # Equal values form a run, within which the places then decide.
    within_runs = (is_new.cumsum(-1) * count + order).topk(count, largest=False)[1]
    return values.to(x.dtype).movedim(-1, axis), order.gather(-1, within_runs).movedim(-1, axis)
