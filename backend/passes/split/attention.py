"""Computes large attention in blocks, so that the scores stay in the cache and are never all in memory."""

import math

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import count_varying, example, example_shape, replaced
from xnnlower.backend.passes.rewriter import Readers, Rule, rule
from xnnlower.serialization.graph import BINARY, UNARY, Op

# Elements of one block of scores: 2 MiB, which the last cache level of a phone holds.
_BLOCK = 2**19
_SMALL_BLOCK = 2**16  # What a core's own cache holds.
# Every block packs the keys and values again, which this many rows pay for.
_FEWEST_ROWS = 256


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

    def block(start: int, length: int) -> Node:
        def part(operand: Node, is_right_factor: bool = False) -> Node:
            at = axis - (node.rank - operand.rank)
            whole = at < 0 or operand.shape[at] == 1 or (is_right_factor and axis == rows_axis)
            return operand if whole else nodes.narrow(operand, at, start, length)

        result = part(chain[0].source)
        for link in [*chain, node]:
            others = (part(operand, link.op is Op.BatchMatrixMultiply) for operand in link.inputs[1:])
            result = link.but(inputs=(result, *others), shape=replaced(link.shape, axis, length))
        return result

    return nodes.concatenate([block(start, min(step, size - start)) for start in range(0, size, step)], axis)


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
