"""torchvision's non-maximum suppression, for which the runtime has no kernel, with the very same result.

A loop takes the boxes in blocks, best first. Each block is held against the boxes that were kept before it, and then
against itself. Time grows as the candidates times the kept boxes, and memory only as the candidates.
"""

import functools
import operator

import torch
from torch import Tensor, fx
from torch.nn import functional

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir.sizes import planned, size_of
from xnnlower.backend.operators.boxes import MOST_CANDIDATES, OVERLAPPED, SURVIVORS
from xnnlower.backend.reading.calls import name_of, value_of
from xnnlower.partitioner.respelling.editing import Substitution, spell_as
from xnnlower.partitioner.respelling.loops import blocks, scan
from xnnlower.partitioner.respelling.picking import take, true_positions
from xnnlower.partitioner.respelling.sorting import stably_sorted

_BLOCK = 124


def _respell(node: fx.Node) -> None:
    _forget_that_two_are_kept(node)
    spell_as(node, _kept, *node.args, _most_boxes(node))


def _is_suppression(node: fx.Node) -> bool:
    is_nms = name_of(node) == "torchvision.nms.default"
    return (
        is_nms and value_of(node.all_input_nodes[0]).dtype == torch.float32 and 0 < _most_boxes(node) <= MOST_CANDIDATES
    )


def _most_boxes(node: fx.Node) -> int:
    try:
        return planned(size_of(value_of(node.all_input_nodes[0]).shape[0]))
    except Unsupported:
        return MOST_CANDIDATES + 1


def _forget_that_two_are_kept(node: fx.Node) -> None:
    """torchvision tells the tracer so, though it may keep one box or none."""
    count = value_of(node).shape[0].node.expr
    for claim in node.graph.find_nodes(op="call_function", target=operator.ge):
        if claim.args[1] == 2 and str(value_of(claim.all_input_nodes[0])) == str(count):
            claim.update_arg(1, 0)


def _kept(boxes: Tensor, scores: Tensor, threshold: float, most: int) -> Tensor:
    order, size = stably_sorted(scores, 0, descending=True)[1], min(_BLOCK, most)
    places = blocks(scores.shape[0], size)
    # ExecuTorch passes no tensor of a counted size into a branch.
    ranked = functional.pad(take(boxes, 0, order), (0, 0, 0, most + size))[: most + size]
    step = functools.partial(_with_block, threshold)
    (is_kept,) = scan(step, [torch.zeros(most + size, dtype=torch.bool)], [places, places < scores.shape[0]], ranked)
    kept = true_positions(is_kept)
    torch._check(kept.shape[0] <= most)
    return take(order, 0, kept)


def _with_block(threshold: float, is_kept: Tensor, places: Tensor, is_real: Tensor, ranked: Tensor) -> list[Tensor]:
    def later_block(block: Tensor, is_kept: Tensor, ranked: Tensor) -> tuple[Tensor]:
        earlier = true_positions(is_kept)
        torch._check(earlier.shape[0] >= 1)
        return (OVERLAPPED(block, ranked.index_select(0, earlier), threshold),)

    def first_block(block: Tensor, is_kept: Tensor, ranked: Tensor) -> tuple[Tensor]:
        return (torch.zeros(block.shape[0], dtype=torch.bool),)

    block = ranked.index_select(0, places)
    # The best box is always kept, which tells the first block from the others.
    (is_overlapped,) = torch.ops.higher_order.cond(is_kept[0], later_block, first_block, (block, is_kept, ranked))
    return [is_kept.index_put([places], SURVIVORS(block, is_real & ~is_overlapped, threshold))]


SUBSTITUTION = Substitution(_is_suppression, _respell)
