"""Matrix products and softmax: the nodes that work on the innermost axes."""

import math

import torch

from xnnlower.backend.builder.alignment import split_alike
from xnnlower.backend.builder.movement import concatenate, narrow, pad
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import count_varying, may_be_empty, replaced, squeezed
from xnnlower.serialization.graph import MAX_RANK, Op

_BAND = 32


def _rows(x: Tensor, inner: list[int]) -> list[list[int]]:
    """Groups with the `inner` axes last, and the others as they lie."""
    filled = [axis for axis, size in enumerate(x.shape) if size != 1]
    groups = x.grouping(filled, lambda first, other: (first in inner) == (other in inner))
    if groups and list(groups[-1]) == inner:
        return groups
    # Axes of size 1 stay, so that an image keeps the rank that its next reader wants.
    outer = [[axis for axis in group if axis not in inner] for group in groups if not group or set(group) - set(inner)]
    return [*outer, inner] if len(outer) < MAX_RANK else [[axis for group in outer for axis in group], inner]


def softmax(x: Tensor, axis: int) -> Tensor:
    if may_be_empty(size := x.shape[axis]):
        return narrow(softmax(pad(x, axis, 1, 0, -math.inf), axis), axis, 1, size)
    # An axis made of two dynamic ones could not be split again after the softmax.
    (pieces,), owners = split_alike([x], whole=[axis] if count_varying([x.shape[axis]]) else [])
    groups = _rows(pieces, [i for i in pieces.memory_order() if owners[i] == axis])
    return Tensor.restored(nodes.unary(Op.Softmax, pieces.stored(groups)), groups, pieces.shape).reshape(x.shape)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a matrix `weight`.

    Where the last axis of `x` is scrambled in memory, as after flattening NHWC, constant weights are reordered to
    match.
    """
    if not weight.is_constant or count_varying(weight.shape):
        return matmul(x, weight.permute((1, 0)))
    last = x.rank - 1
    shape = replaced(x.shape, last, weight.shape[0])
    (x,), owners = split_alike([x], whole=[last] if _has_groups(weight) else [])
    first = owners.index(last)
    inner = [axis for axis in x.memory_order() if axis >= first]
    groups = _rows(x, inner)
    columns = weight.reshape((weight.shape[0], *x.shape[first:]))
    filter = columns.stored([[0], [axis - first + 1 for axis in inner]])
    node = nodes.fully_connected(x.stored(groups), filter)
    return Tensor.restored(node, [*groups[:-1], [first]], (*x.shape[:first], weight.shape[0])).reshape(shape)


def mix(x: Tensor, axis: int, matrix: torch.Tensor) -> Tensor:
    """Replace an axis with weighted sums of its elements, one for each row of the matrix."""
    rows = x.move_axis(axis, -1)
    if matrix.shape[1] <= 2 * _BAND:
        return linear(rows, Tensor.of(nodes.constant(matrix))).move_axis(-1, axis)
    # Each result reads a few neighbours, so the matrix is zero but for a band, which is taken block by block.
    groups = _rows(rows, [rows.rank - 1])
    rows, parts = Tensor.restored(rows.stored(groups), groups, rows.shape), []
    for block in matrix.split(_BAND):
        used = block.any(0).nonzero().flatten().tolist() or [0]
        columns = narrow(rows, rows.rank - 1, used[0], used[-1] + 1 - used[0])
        parts.append(linear(columns, Tensor.of(nodes.constant(block[:, used[0] : used[-1] + 1]))))
    return concatenate(parts, rows.rank - 1).move_axis(-1, axis)


def _has_groups(weight: Tensor) -> bool:
    """Reordering columns would break up the groups of quantized weights."""
    return weight.node.op is Virtual.DEQUANTIZE and len(squeezed(weight.node.inputs[1].shape)) > 1


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `torch.matmul`."""
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    batch = nodes.broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    a, b = a.expand((*batch, *a.shape[-2:])), b.expand((*batch, *b.shape[-2:]))
    matrix = _without_batch_copies(b)
    if b.is_constant and not count_varying(b.shape[-2:]) and all(size == 1 for size in matrix.shape[:-2]):
        return linear(a, matrix.reshape(b.shape[-2:]).permute((1, 0)))
    if any(map(may_be_empty, (*shape, a.shape[-1]))):
        return _padded_product(a, b)
    if count_varying(shape) <= 1:
        (a, b), _ = split_alike([a, b], whole=[len(batch), len(batch) + 1])
    split_shape = (*a.shape[:-1], b.shape[-1])
    a, b = _without_batch_copies(a), _without_batch_copies(b)
    core_shape = (*nodes.broadcast_shape(a.shape[:-2], b.shape[:-2]), *shape[-2:])
    rows, columns = a.rank - 2, a.rank - 1
    may_merge = count_varying(core_shape) <= 1 and not a.is_rigid and not b.is_rigid
    groups = _batch_groups(a, b, may_merge)
    # Matrices of `a` that meet the same matrix of `b` become rows of one product, which packs `b` only once.
    shared = groups.pop() if may_merge and groups and groups[-1] and b.shape[groups[-1][0]] == 1 else []
    # With just one of them, that would only reshape `b`, which may be a copy.
    is_needless = all(a.shape[axis] == 1 for axis in shared) and b.node.rank == b.rank
    if shared and (is_needless or count_varying([*(a.shape[axis] for axis in shared), a.shape[rows]]) > 1):
        groups, shared = [*groups, shared], []
    transposed = b.memory_order().index(rows) > b.memory_order().index(columns)
    left = a.stored([*groups, [*shared, rows], [columns]])
    right = b.stored([*groups, [columns], [rows]] if transposed else [*groups, [rows], [columns]])
    node = nodes.batch_matmul(left, right, transposed)
    return Tensor.restored(node, [*groups, [*shared, rows], [columns]], core_shape).expand(split_shape).reshape(shape)


def _padded_product(a: Tensor, b: Tensor) -> Tensor:
    """XNNPACK takes no empty matrix, and broadcasts an empty batch to one of 1. So each such axis gains zeros first."""
    shape = (*a.shape[:-1], b.shape[-1])

    def padded(x: Tensor) -> Tensor:
        core = _without_batch_copies(x)
        for axis, size in enumerate(core.shape):
            core = pad(core, axis, int(may_be_empty(size)), 0)
        return core.expand([size + may_be_empty(size) for size in x.shape])

    result = matmul(padded(a), padded(b))
    for axis, size in enumerate(shape):
        result = narrow(result, axis, int(may_be_empty(size)), size)
    return result


def _without_batch_copies(x: Tensor) -> Tensor:
    return Tensor(x.node, (*x.unexpanded().axes[:-2], *x.axes[-2:]))


def _batch_groups(a: Tensor, b: Tensor, may_merge: bool) -> list[list[int]]:
    axes = range(a.rank - 2)
    if a.rank <= 4 or not may_merge:
        return [[axis] for axis in axes]
    groups: list[list[int]] = []
    for axis in axes:
        if a.shape[axis] == b.shape[axis] == 1:
            continue
        if groups and all((x.shape[groups[-1][0]] == 1) == (x.shape[axis] == 1) for x in (a, b)):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups
