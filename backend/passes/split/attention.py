"""Computes large attention in blocks, so that the scores stay in the cache and are never all in memory."""

import math
from collections.abc import Mapping, Sequence

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import count_varying, example, example_shape
from xnnlower.backend.passes.rewriter import Readers, Rule, rule
from xnnlower.serialization.graph import BINARY, TRANSPOSE_WEIGHTS, UNARY, Op

# Elements of one block of scores: 2 MiB, which the last cache level of a phone holds.
_BLOCK = 2**19
_SMALL_BLOCK = 2**16  # What a core's own cache holds.
# Every block packs the keys and values again, which this many rows pay for.
_FEWEST_ROWS = 256
QUERIES, KEYS = -2, -1


def score_chain(weights: Node, readers: Readers) -> list[Node] | None:
    """The nodes from the first product to the attention weights, if nothing else reads any of them."""
    chain = [weights]
    while chain[-1].op is not Op.BatchMatrixMultiply:
        step = chain[-1]
        if step.op not in {Op.Softmax, Op.Convert, *BINARY, *UNARY} or step.source.shape != step.shape:
            return None
        chain.append(step.source)
    is_attention = any(step.op is Op.Softmax for step in chain)
    return chain[::-1] if is_attention and all(map(readers.single, chain)) else None


@rule(Op.BatchMatrixMultiply)
def attend_in_blocks(node: Node, readers: Readers) -> Node | None:
    return _in_blocks(node, readers, _BLOCK)


def _in_blocks(node: Node, readers: Readers, block_size: int) -> Node | None:
    weights = node.source
    if weights.count <= block_size or weights.rank != node.rank or weights.shape[:-1] != node.shape[:-1]:
        return None
    rows_axis = node.rank - 2
    axis = next(
        (i for i in range(node.rank - 1) if weights.shape[i] != 1 and not count_varying([weights.shape[i]])), None
    )
    if axis is None or (chain := score_chain(weights, readers)) is None:
        return None
    size = example(weights.shape[axis])
    step = max(block_size * size // math.prod(example_shape(weights.shape)), _FEWEST_ROWS if axis == rows_axis else 1)
    step = math.ceil(size / math.ceil(size / step))
    if step >= size:
        return None

    blocks = ({axis - node.rank: range(start, min(start + step, size))} for start in range(0, size, step))
    return nodes.concatenate([block_of(chain, node, stretches) for stretches in blocks], axis)


def block_of(chain: Sequence[Node], last: Node, stretches: Mapping[int, range]) -> Node:
    """Attention on stretches of the scores' axes, which count from the end: the keys, the queries, and the batch."""

    def part(operand: Node, queries: int | None, keys: int | None) -> Node:
        """The operand has these axes for them, or none."""
        for of_scores, stretch in stretches.items():
            axis = {QUERIES: queries, KEYS: keys}.get(of_scores, of_scores)
            if axis is not None and -axis <= operand.rank and operand.shape[axis] != 1:
                operand = nodes.narrow(operand, operand.rank + axis, stretch.start, len(stretch))
                operand.origins = operand.origins or last.origins
        return operand

    def right_factor(product: Node, keys: int) -> Node:
        return part(product.inputs[1], None, QUERIES + KEYS - keys if product.flags & TRANSPOSE_WEIGHTS else keys)

    first = chain[0]
    shape = tuple(len(stretches[i]) if i in stretches else size for i, size in enumerate(first.shape, -first.rank))
    scores = first.but(inputs=(part(first.source, QUERIES, None), right_factor(first, -1)), shape=shape)
    for link in chain[1:]:
        scores = link.but(inputs=(scores, *(part(operand, QUERIES, KEYS) for operand in link.inputs[1:])), shape=shape)
    return last.but(inputs=(scores, right_factor(last, -2)), shape=(*shape[:-1], last.shape[-1]))


def pattern(node: Node) -> list[Node] | None:
    is_large = node.op is Op.BatchMatrixMultiply and node.source.count > _SMALL_BLOCK
    chain = score_chain(node.source, Readers()) if is_large else None
    return chain and [*chain, node]


def _in_blocks_of(size: int) -> Rule:
    def attend_in_tuned_blocks(node: Node, readers: Readers) -> Node | None:
        return _in_blocks(node, readers, size)

    return rule(Op.BatchMatrixMultiply)(attend_in_tuned_blocks)


VARIANTS = {
    "direct": [attend_in_blocks],
    "small blocks": [_in_blocks_of(_SMALL_BLOCK)],
    "large blocks": [_in_blocks_of(4 * _BLOCK)],
}
