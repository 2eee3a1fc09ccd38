"""Computes at export what depends on no input."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from xnnlower.backend.builder.movement import runs_of
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, evaluate, in_order, substitute
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.layers import filter_of, with_filter
from xnnlower.backend.ir.sizes import example
from xnnlower.backend.ir.weights import LARGE, SMALL
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import WEIGHTED, Op


@rule(Virtual.UNREAD)
def read_constant(node: Node, readers: Readers) -> Node:
    return nodes.constant(evaluate(node))


@rule(*Op, Virtual.DEQUANTIZE, Virtual.GATHER, Virtual.SETTLE)
def fold_constant(node: Node, readers: Readers) -> Node | None:
    if not node.is_constant or any(source.op is not Virtual.CONSTANT for source in node.inputs):
        return None
    grows = node.count > max(LARGE, 4 * sum(source.count for source in set(node.inputs)))
    return None if grows else nodes.constant(evaluate(node), node.type)


@rule(*WEIGHTED)
def fold_filter(node: Node, readers: Readers) -> Node | None:
    """A filter is packed, so it has to be written out however large it grows."""
    if node.inputs[1].op is Virtual.CONSTANT:
        return None
    return with_filter(node, evaluate(node.inputs[1]))


@rule(Virtual.GATHER)
def gather_by_slices(node: Node, readers: Readers) -> Node | None:
    if node.source.op is Virtual.CONSTANT:
        return nodes.constant(evaluate(node))
    parts = [nodes.narrow(node.source, node.params, run.start, len(run)) for run in index_runs(node)]
    return nodes.concatenate(parts, node.params)


def index_runs(gather: Node) -> list[range]:
    size = example(gather.source.shape[gather.params])
    return runs_of((evaluate(gather.inputs[1]).values.long().flatten() % size).tolist())


def mark_shared_filters(outputs: Sequence[Node], elsewhere: Iterable[int]) -> list[Node]:
    """Keep later rules from changing a filter that several nodes use, or that several files do.

    `elsewhere` has the addresses of weights that other delegates use too.
    """
    filters = [filter_of(node).values for node in in_order(outputs) if node.op in WEIGHTED]
    uses = collections.Counter(values.data_ptr() for values in filters if values.numel() > SMALL)

    uses.update(elsewhere)

    def mark(node: Node, original: Node) -> Node:
        if node.op is not Virtual.CONSTANT:
            return node
        external = node.params.external_tag is not None and node.rank == 2
        if external or uses[node.params.values.data_ptr()] > 1:
            return node.but(params=dataclasses.replace(node.params, shared=True))
        return node

    return substitute(outputs, mark)
