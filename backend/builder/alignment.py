"""Brings the operands of one node to a common layout, moving as little data as possible."""

import itertools
import operator
from collections.abc import Container, Sequence

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import Size, divides, largest


def leader(tensors: Sequence[Tensor]) -> Tensor:
    """The operand whose layout the others take: the largest, then the least scrambled, then the latest."""

    def claim(tensor: Tensor) -> tuple[bool, int, int, int]:
        coalesced = tensor.coalesced()
        return not tensor.is_constant, tensor.node.count, -max(map(len, coalesced.axes), default=0), tensor.node.depth

    return max(tensors, key=claim)


def split_alike(tensors: Sequence[Tensor], whole: Container[int] = ()) -> tuple[list[Tensor], list[int]]:
    """Split the axes so that each is a single piece in every tensor, except for those to keep `whole`.

    The tensors' other axes have equal sizes. Also returns the original axis of each new one.
    """
    axes = range(tensors[0].rank)
    if any(tensor.is_rigid for tensor in tensors):
        return list(tensors), list(axes)
    if any(axis not in whole and _common_factors(tensors, axis) is None for axis in axes):
        tensors = [tensor.coalesced() for tensor in tensors]
    # An axis that the tensors cut in ways that don't fit together stays whole, and is gathered when it is stored.
    factors = [None if axis in whole else _common_factors(tensors, axis) for axis in axes]

    def split_shape(tensor: Tensor) -> list[Size]:
        return [part for size, parts in zip(tensor.shape, factors, strict=True) for part in parts or [size]]

    owners = [axis for axis, parts in enumerate(factors) for _ in parts or [1]]
    return [tensor.reshape(split_shape(tensor)) for tensor in tensors], owners


def _common_factors(tensors: Sequence[Tensor], axis: int) -> list[Size] | None:
    cuts: set[Size] = {1}
    for tensor in tensors:
        cuts.update(itertools.accumulate((piece.size for piece in tensor.axes[axis]), operator.mul))
    steps = list(itertools.pairwise(sorted(cuts, key=largest)))
    return [end // start for start, end in steps] if all(divides(start, end) for start, end in steps) else None
