"""Weights that are made anew, some rows at a time, whenever they are needed. So a model need not fit in memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

aten = torch.ops.aten

ELEMENTS_AT_ONCE = 2**23


class Deferred(torch.Tensor):
    """A float32 tensor with no memory. Linears, lookups and indexing of the first axis read only what they need.

    Any other operator reads all of it, and gives a plain tensor.
    """

    read: Callable[[slice], torch.Tensor]  # Gives these rows.

    @staticmethod
    def __new__(cls, shape: Sequence[int], read: Callable[[slice], torch.Tensor]) -> Deferred:
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        tensor.read = read
        return tensor

    def __getitem__(self, key: Any) -> torch.Tensor:
        if isinstance(key, slice) and key.step is None:
            return self.read(slice(*key.indices(len(self))[:2]))
        if isinstance(key, int):
            return self[key:][0] if key == -1 else self[key : key + 1][0]
        return loaded(self)[key]

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Whoever copies a weight means to change it."""
        return torch.nn.Parameter(loaded(self).clone(), requires_grad=False)

    def data_ptr(self) -> int:
        return id(self)

    def detach(self) -> Deferred:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, aten.linear.default) and not kwargs and isinstance(args[1], cls):
            x, weight, bias = (*args, None)[:3]
            return _Product.apply(x, weight) if bias is None else _Product.apply(x, weight) + bias
        if func is functional.embedding and kwargs.get("max_norm") is None:
            return rows_at(args[1], args[0])
        if func is aten.embedding.default:
            return rows_at(args[0], args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} would change a weight that stays on disk")
        args, kwargs = pytree.tree_map_only(cls, loaded, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Product(torch.autograd.Function):
    """A linear that does not keep its weight for the backward pass."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: Deferred) -> torch.Tensor:
        context.weight = weight
        result = x.new_empty(*x.shape[:-1], len(weight))
        for rows in row_blocks(weight):
            result[..., rows] = functional.linear(x, weight[rows])
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return sum(gradients[0][..., rows] @ context.weight[rows] for rows in row_blocks(context.weight)), None


def loaded(weight: torch.Tensor) -> torch.Tensor:
    return weight[:] if isinstance(weight, Deferred) else weight


def row_blocks(weight: torch.Tensor, elements: int = ELEMENTS_AT_ONCE) -> Iterator[slice]:
    step = max(1, elements // weight.shape[1])
    return (slice(start, start + step) for start in range(0, len(weight), step))


def rows_at(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if indices.numel() and not 0 <= indices.min() <= indices.max() < len(table):
        raise IndexError(f"an index is outside a table of {len(table)} rows")
    result = torch.empty(*indices.shape, table.shape[1])
    for rows in row_blocks(table):
        if (inside := (indices >= rows.start) & (indices < rows.stop)).any():
            first, last = map(int, torch.aminmax(indices[inside]))
            result[inside] = table[first : last + 1][indices[inside] - first]
    return result


def narrowed(weight: torch.Tensor, start: int, length: int) -> Deferred:
    return Deferred((length, *weight.shape[1:]), lambda rows: weight[start + rows.start : start + rows.stop])


def mapped(weight: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`change` treats each row by itself, and keeps its width. It is put off only where the result would be large."""
    result = Deferred(weight.shape, lambda rows: change(weight[rows]))
    return result if weight.numel() > ELEMENTS_AT_ONCE else loaded(result)


def stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """As `torch.cat`, but deferred if a part is."""
    starts = [0, *itertools.accumulate(map(len, parts))]

    def read(rows: slice) -> torch.Tensor:
        spans = zip(parts, starts, starts[1:], strict=False)
        met = [(part, start) for part, start, end in spans if start < rows.stop and rows.start < end]
        return torch.cat([part[max(rows.start - start, 0) : rows.stop - start] for part, start in met])

    result = Deferred((starts[-1], *parts[0].shape[1:]), read)
    return result if any(isinstance(part, Deferred) for part in parts) else loaded(result)
