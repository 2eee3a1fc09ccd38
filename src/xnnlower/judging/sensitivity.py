"""How far float32 rounding alone moves a model's outputs. Some trained models, such as Whisper, magnify it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.calls import target_of
from xnnlower.judging.ceilings import MAGNIFIED_ROUNDING, Allowance
from xnnlower.judging.comparing import compare
from xnnlower.loading.programs import as_tensors, flat_module
from xnnlower.support.tensors import to_numpy

_STEPS_PER_SUM = 16  # A sum of n terms in another order is off by about sqrt(n) / 2 steps, and layers sum a thousand.


class Jittering(fx.Interpreter):
    """Moves each new float32 tensor by about one step."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(7919)  # Test inputs often come from small seeds.

    def run_node(self, n: fx.Node) -> Any:
        result, target = super().run_node(n), target_of(n)
        is_new = target is not None and not any(each.alias_info for each in target._schema.returns)
        if not (is_new and isinstance(result, torch.Tensor) and result.dtype == torch.float32):
            return result
        noise = torch.randn(result.shape, generator=self._generator) * torch.finfo(torch.float32).eps
        return result.clone().copy_(result + result.nan_to_num(0, 0, 0) * noise)


@torch.no_grad()
def jittered(program: ExportedProgram, arguments: Sequence[Any]) -> list[Any]:
    results = Jittering(flat_module(program)).run(*as_tensors(program, arguments))
    return [to_numpy(result) for result in pytree.tree_leaves(results)]


def rounding_allowance(moved: Sequence[Any], expected: Sequence[Any]) -> Allowance:
    drift, _ = compare(moved, expected, 0.0)
    # A larger drift comes from a step function, which our lowerings keep exact.
    limit = min(_STEPS_PER_SUM * drift, MAGNIFIED_ROUNDING) if drift < MAGNIFIED_ROUNDING else 0.0
    return Allowance("magnified rounding", "the model magnifies it in eager too", limit)
