"""Other spellings of operators that ExecuTorch's default checks mishandle before any partitioner runs.

They reject adaptive max pooling, which is outside the core set, yet has no decomposition to be preserved from.
Operators outside the aten namespace pass. And they take the `len` of a split's first result, which fixes a dynamic
batch at the example's size with no word.
"""

import itertools
from collections.abc import Callable, Sequence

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


def _split_with_sizes(x: torch.Tensor, split_sizes: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    return [
        x.narrow(dim, start, size)
        for start, size in zip(itertools.accumulate(split_sizes, initial=0), split_sizes, strict=False)
    ]


def _split(x: torch.Tensor, split_size: int, dim: int = 0) -> list[torch.Tensor]:
    count = int((x.shape[dim] + split_size - 1) // split_size)
    return _split_with_sizes(x, [*[split_size] * (count - 1), x.shape[dim] - split_size * (count - 1)], dim)


# torch turns a chunk into a split first.
SPLITS_AS_SLICES: dict[object, Callable[..., list[torch.Tensor]]] = {
    torch.ops.aten.split_with_sizes.default: _split_with_sizes,
    torch.ops.aten.split.Tensor: _split,
}
