"""Slices that count from the end of a dynamic axis. The wire format's count only from the start."""

from collections.abc import Sequence

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.layers import sampled
from xnnlower.backend.ir.sizes import count_varying, example, product
from xnnlower.serialization.graph import TO_THE_END, Op, Slice

_FEWEST_CHANNELS = 16  # With fewer, a filter is slower than the copies.


def without_slices_from_the_end(outputs: Sequence[Node]) -> list[Node]:
    def change(node: Node, original: Node) -> Node:
        if node.op is not Virtual.FROM_END:
            return node
        result = _by_filter(node) if count_varying(node.source.shape) > 1 or _suits_a_filter(node) else _by_rows(node)
        for fresh in in_order([result], {node.source}):
            fresh.origins = node.origins
        return result

    return substitute(outputs, change)


def _suits_a_filter(node: Node) -> bool:
    axis, _ = node.params
    has_channels = example(product(node.shape[axis + 1 :])) >= _FEWEST_CHANNELS
    return node.type == FLOAT and has_channels and bool(count_varying(node.shape))


def _by_filter(node: Node) -> Node:
    (axis, dropped), x = node.params, Tensor.of(nodes.convert(node.source, FLOAT))
    start = example(x.shape[axis] - dropped - node.shape[axis])
    if x.is_rigid:
        others = [i for i, size in enumerate(x.shape) if size != 1]
        channels = [i for i in others if isinstance(x.shape[i], int)][-1:]
        outer = [[i] for i in others if i not in channels]
        groups = [*[[]] * (3 - len(outer)), *outer, channels]
        if groups[0] == [axis]:
            groups[:2] = groups[1::-1]
    else:
        groups = [list(range(axis)), [], [axis], list(range(axis + 1, x.rank))]
    image = sampled(x.stored(groups), groups.index([axis]), start, 1, dropped)
    return nodes.convert(Tensor.restored(image, groups, node.shape).contiguous(), node.type)


def _by_rows(node: Node) -> Node:
    """Once all rows are moved on by some elements, the end of each one is the start of the next."""
    (axis, dropped), source = node.params, node.source
    size, length = source.shape[axis], node.shape[axis]
    outer, inner = example(product(source.shape[:axis])), example(product(source.shape[axis + 1 :]))
    shift = dropped + length if isinstance(length, int) else dropped
    first = source
    for i in range(axis):
        first = nodes.narrow(first, i, 0, 1)
    # Any elements will do ahead and behind, as long as they make one more row.
    parts = nodes.narrow(first, axis, 0, shift), source, nodes.narrow(first, axis, shift, size - shift)
    if outer > 1:
        joined = nodes.concatenate([nodes.reshape(part, [product(part.shape)]) for part in parts], 0)
    else:
        joined = nodes.concatenate(parts, axis)
    rows = nodes.reshape(joined, (outer + 1, size * inner))
    row, start = (1, 0) if isinstance(length, int) else (0, size - length)
    wanted = Slice((row, example(start) * inner), (outer, length * inner if isinstance(length, int) else TO_THE_END))
    return nodes.reshape(nodes.make(Op.StaticSlice, rows, params=wanted), node.shape)
