"""Splits and merges static axes beside several dynamic ones, which XNNPACK's reshape cannot do.

Slices and concatenations follow any number of dynamic axes. So [batch, length, 384] becomes [batch, length, 12, 32] as
twelve slices, joined along a new axis.
"""

import itertools
import math

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import Shape, Varying, example, squeezed
from xnnlower.serialization.graph import MAX_RANK

_MOST_SLICES = 64


def _stretches(shape: Shape) -> list[tuple[int, ...]]:
    """The static sizes before, between and after the dynamic ones."""
    cuts = [-1, *(axis for axis, size in enumerate(shape) if isinstance(size, Varying)), len(shape)]
    return [tuple(map(example, shape[start + 1 : end])) for start, end in itertools.pairwise(cuts)]


def can_regroup(old: Shape, new: Shape) -> bool:
    old, new = squeezed(old), squeezed(new)
    if [size for size in old if isinstance(size, Varying)] != [size for size in new if isinstance(size, Varying)]:
        return False
    changed = [(a, b) for a, b in zip(_stretches(old), _stretches(new), strict=True) if a != b]
    outer_sizes = [size for pair in changed for stretch in pair for size in stretch[:-1]]
    # Dropping an axis of size 1 takes room for two.
    fits = len(old) + sum(max(len(b) - len(a), 0) for a, b in changed) < MAX_RANK
    return (
        fits and all(math.prod(a) == math.prod(b) for a, b in changed) and max(outer_sizes, default=0) <= _MOST_SLICES
    )


def regrouped(source: Node, shape: Shape) -> Node:
    node, axis = nodes.reshape(source, squeezed(source.shape)), 0
    for old, new in zip(_stretches(node.shape), _stretches(squeezed(shape)), strict=True):
        if old != new:
            for offset in reversed(range(len(old) - 1)):
                node = _merged(node, axis + offset)
            for offset, size in enumerate(new[:-1]):
                node = _split(node, axis + offset, size)
        axis += len(new) + 1
    return nodes.reshape(node, shape)


def _merged(node: Node, axis: int) -> Node:
    """This axis and the next as one."""
    joined = nodes.concatenate([nodes.narrow(node, axis, i, 1) for i in range(example(node.shape[axis]))], axis + 1)
    return nodes.reshape(joined, squeezed(joined.shape))


def _split(node: Node, axis: int, count: int) -> Node:
    length = example(node.shape[axis]) // count
    wider = nodes.reshape(node, (*node.shape[:axis], 1, *node.shape[axis:]))
    return nodes.concatenate([nodes.narrow(wider, axis + 1, i * length, length) for i in range(count)], axis)
