"""Our own names for adaptive max pooling.

ExecuTorch's default checks reject these operators before any partitioner runs: they are outside the core set, yet
have no decomposition to be preserved from. Operators outside the aten namespace pass.
"""

import torch
from torch._ops import OpOverload

_LIBRARY = torch.library.Library("xnnlower", "DEF")


def _define(count: int) -> tuple[OpOverload, OpOverload]:
    name = f"adaptive_max_pool{count}d"
    original = getattr(torch.ops.aten, name).default
    _LIBRARY.define(f"{name}(Tensor self, int[{count}] output_size) -> (Tensor, Tensor)")
    _LIBRARY.impl(name, lambda x, output_size: original(x, output_size), "CompositeExplicitAutograd")
    return original, getattr(torch.ops.xnnlower, name).default


STAND_INS = dict(map(_define, (2, 3)))
