"""Other spellings of what ExecuTorch mishandles before any partitioner runs.

It gives a delegate in a branch or loop no weights. Its default checks reject adaptive max pooling, which is outside the
core set, yet has no decomposition to be preserved from. Operators outside the aten namespace pass. And they take the
`len` of a split's first result, which fixes a dynamic batch at the example's size with no word. An uninitialized
tensor is fixed likewise, and `empty_like` becomes an operator that the checks reject.
"""

import itertools
import weakref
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

# The caller's program owns these tensors, and outlives its lowering.
_WEIGHTS: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_LIBRARY.define("stored_weight(int key, int[] size, ScalarType dtype) -> Tensor")
_LIBRARY.impl("stored_weight", lambda key, size, dtype: _WEIGHTS[key].detach(), "CompositeExplicitAutograd")
torch.library.register_fake(
    "xnnlower::stored_weight", lambda key, size, dtype: torch.empty(size, dtype=dtype), lib=_LIBRARY
)
STORED_WEIGHT = torch.ops.xnnlower.stored_weight.default


def naming(weight: torch.Tensor) -> tuple[int, list[int], torch.dtype]:
    """The arguments with which STORED_WEIGHT gives this tensor."""
    _WEIGHTS[id(weight)] = weight
    return id(weight), list(weight.shape), weight.dtype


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


EMPTY_AS_ZEROS: dict[object, Callable[..., torch.Tensor]] = {
    torch.ops.aten.empty.memory_format: lambda size, memory_format=None, **options: torch.zeros(size, **options),
    torch.ops.aten.new_empty.default: torch.ops.aten.new_zeros.default,
    torch.ops.aten.empty_like.default: torch.ops.aten.zeros_like.default,
}
