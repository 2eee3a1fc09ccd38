"""Skips the blocks of causal or windowed attention that a constant mask closes."""

from collections.abc import Sequence

import torch

from xnnlower.backend.analysis.ranges import Ranges
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, evaluate, in_order, substitute
from xnnlower.backend.ir.layers import behind
from xnnlower.backend.ir.sizes import count_varying, example_shape
from xnnlower.backend.passes.rewriter import Readers
from xnnlower.backend.passes.split.attention import KEYS, QUERIES, block_of, score_chain
from xnnlower.serialization.graph import Op

_CLOSED = -1e30  # No score outweighs this.
# Each block copies and packs its keys and values, which fewer rows would not repay.
_FEWEST_ROWS, _MOST_BLOCKS, _MOST_KEPT = 128, 8, 0.8


def without_closed_blocks(outputs: Sequence[Node]) -> list[Node]:
    readers, ranges = Readers.in_graph(outputs), Ranges()

    def change(node: Node, original: Node) -> Node:
        if node.op is not Op.BatchMatrixMultiply or count_varying(node.source.shape[-2:]):
            return node
        chain = score_chain(original.source, readers)
        if not chain or not (blocks := _open_blocks(chain)):
            return node
        # In eager, NaN or infinity reaches every row, also from behind the mask.
        if not all(ranges[x].is_finite for x in (*chain[0].inputs, original.inputs[1])):
            return node
        chain = score_chain(node.source, Readers()) or []
        parts = [block_of(chain, node, {QUERIES: rows, KEYS: keys}) for rows, keys in blocks]
        return nodes.concatenate(parts, node.rank - 2).but(origins=node.origins)

    has_softmax = any(node.op is Op.Softmax for node in in_order(outputs))
    return substitute(outputs, change) if has_softmax else list(outputs)


def _open_blocks(chain: Sequence[Node]) -> list[tuple[range, range]]:
    """Queries, and the keys that any of them may see."""
    steps = [node for node in chain if node.op is not Op.Convert]
    if len(steps) < 3 or (steps[-2].op, steps[-1].op) != (Op.Add, Op.Softmax):
        return []
    mask, (queries, keys) = behind(steps[-2].inputs[1], [Op.Convert]), example_shape(steps[-1].shape[-2:])
    if not mask.is_constant or mask.shape[-2:] != (queries, keys) or queries < 2 * _FEWEST_ROWS:
        return []
    is_open = ~(evaluate(mask).real().reshape(-1, queries, keys) <= _CLOSED)
    if not is_open.any(2).all():
        return []
    blocks = []
    for rows in torch.arange(queries).chunk(min(queries // _FEWEST_ROWS, _MOST_BLOCKS)):
        seen = is_open[:, rows].any(1).any(0).nonzero()
        blocks.append((range(rows[0], rows[-1] + 1), range(seen[0], seen[-1] + 1)))
    return blocks if sum(len(rows) * len(seen) for rows, seen in blocks) <= _MOST_KEPT * queries * keys else []
