"""XNNPACK calls memcpy for each stretch that a slice or concatenation copies. For single elements, transposes win."""

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import count_varying, example, product
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.backend.passes.simplify.constant_folding import index_runs
from xnnlower.serialization.graph import CONCATENATIONS, Op

_FEWEST_ROWS = 32
# A transpose reads whole rows, which pays only while few of their elements are dropped.
_WIDEST_ROW = 4


def _columns_first(node: Node, axis: int) -> Node:
    rows, columns = product(node.shape[:axis]), node.shape[axis]
    return (
        nodes.reshape(node, (1, rows))
        if columns == 1
        else nodes.transpose(nodes.reshape(node, (rows, columns)), (1, 0))
    )


def _is_innermost_of_many(node: Node, axis: int) -> bool:
    many = example(product(node.shape[:axis])) >= _FEWEST_ROWS and count_varying(node.shape) <= 1
    return many and product(node.shape[axis + 1 :]) == 1 and not node.is_constant


def _back(columns: Node, node: Node) -> Node:
    return nodes.reshape(columns if columns.shape[0] == 1 else nodes.transpose(columns, (1, 0)), node.shape)


@rule(Virtual.GATHER)
def gather_columns_as_rows(node: Node, readers: Readers) -> Node | None:
    axis = node.params
    if not _is_innermost_of_many(node, axis) or len(index_runs(node)) * 4 < example(node.shape[axis]):
        return None
    columns = _columns_first(node.source, axis)
    return _back(node.reading(columns, params=0, shape=(node.shape[axis], columns.shape[1])), node)


@rule(*CONCATENATIONS)
def interleave_by_transposing(node: Node, readers: Readers) -> Node | None:
    axis = node.params.axis
    if not _is_innermost_of_many(node, axis) or any(part.shape[axis] != 1 for part in node.inputs):
        return None
    return _back(nodes.concatenate([_columns_first(part, axis) for part in node.inputs], 0), node)


@rule(Op.StaticSlice)
def take_column_by_transposing(node: Node, readers: Readers) -> Node | None:
    source, axis = node.source, node.rank - 1
    width = source.shape[axis]
    if node.shape != (*source.shape[:axis], 1) or not isinstance(width, int) or width > _WIDEST_ROW:
        return None
    if not _is_innermost_of_many(node, axis):
        return None
    return _back(nodes.narrow(_columns_first(source, axis), 0, node.params.offsets[axis], 1), node)
