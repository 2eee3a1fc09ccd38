"""A tensor as visitors see it: logical axes laid over a node's memory.

Each axis is a product of pieces, and each piece either has a place in memory or is broadcast. Permutes, reshapes and
expands only edit that description. Data moves in `contiguous`, when a node needs one particular order, so a chain of
views costs at most one transpose and often none.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xnnlower.backend.builder.regrouping import can_regroup, regrouped
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.sizes import Shape, Size, count_varying, divides, largest, product, replaced, squeezed
from xnnlower.serialization.graph import CONCATENATE_BY_COUNT, MAX_RANK, Op


class Piece(NamedTuple):
    size: Size
    # Pieces lie in memory in the order of their places. Splitting one extends its place. () means broadcast.
    place: tuple[int, ...]


Axis = tuple[Piece, ...]
# For each axis of a node, the logical axes that it holds.
Groups = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    node: Node
    axes: tuple[Axis, ...]

    @staticmethod
    def of(node: Node) -> Tensor:
        return Tensor(node, tuple(() if size == 1 else (Piece(size, (i,)),) for i, size in enumerate(node.shape)))

    @staticmethod
    def restored(node: Node, groups: Groups, shape: Shape) -> Tensor:
        """The inverse of `stored`: the tensor of this shape whose axes the node holds in these groups."""
        order = _completed(groups, len(shape))
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return Tensor.of(node).reshape([shape[axis] for axis in order]).permute(inverse)

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(product(piece.size for piece in axis) for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def is_constant(self) -> bool:
        return self.node.is_constant

    @property
    def pieces(self) -> list[Piece]:
        return [piece for axis in self.axes for piece in axis]

    @property
    def is_rigid(self) -> bool:
        """With several dynamic axes, static axes split or merge only by copying, and dynamic ones not at all."""
        return count_varying(self.shape) > 1

    def over(self, node: Node) -> Tensor:
        """The same axes over another node with the same memory layout."""
        return Tensor(node, self.axes)

    def permute(self, order: Iterable[int]) -> Tensor:
        return Tensor(self.node, tuple(self.axes[axis] for axis in order))

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        moved = order.pop(source)
        order.insert(destination % self.rank, moved)
        return self.permute(order)

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        return Tensor(self.node, (*self.axes[:axis], (), *self.axes[axis:]))

    def squeeze(self, *axes: int) -> Tensor:
        dropped = {axis % self.rank for axis in axes}
        return Tensor(self.node, tuple(axis for i, axis in enumerate(self.axes) if axis or i not in dropped))

    def expand(self, shape: Sequence[Size]) -> Tensor:
        axes = ((),) * (len(shape) - self.rank) + self.axes
        pairs = zip(axes, shape, strict=True)
        return Tensor(self.node, tuple(axis if axis or size == 1 else (Piece(size, ()),) for axis, size in pairs))

    def unexpanded(self) -> Tensor:
        """Axes that are wholly broadcast, back at size 1."""
        return Tensor(self.node, tuple(axis if any(piece.place for piece in axis) else () for axis in self.axes))

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        shape = tuple(shape)
        if squeezed(shape) == squeezed(self.shape):
            filled = (axis for axis in self.axes if axis)
            return Tensor(self.node, tuple(() if size == 1 else next(filled) for size in shape))
        has_rigid_pieces = count_varying(piece.size for piece in self.pieces) > 1
        if has_rigid_pieces or count_varying(shape) > 1:
            axes = self._rows_regrouped(shape)
        else:
            axes = _regroup(self.pieces, shape) or _regroup(self._merged(self.pieces), shape)
        if axes:
            return Tensor(self.node, axes)
        if count_varying(shape) > 1 and can_regroup(self.shape, shape):
            return Tensor.of(regrouped(self.contiguous(), shape))
        nodes.check_reshape(self.shape, shape)
        node = self.stored([[axis] for axis in range(self.rank) if self.axes[axis]] if has_rigid_pieces else [])
        flat = Tensor.of(nodes.reshape(node, [product(shape)]))
        # A size that is zero somewhere in its range divides nothing, so then the node takes the shape itself.
        axes = _regroup(flat.pieces, shape)
        return Tensor(flat.node, axes) if axes else Tensor.of(nodes.reshape(node, nodes.within_rank(shape)))

    def _rows_regrouped(self, shape: Shape) -> tuple[Axis, ...] | None:
        """Several dynamic axes flattened into rows, or restored, with the node left as it is.

        A decomposed linear does both, and XNNPACK could not undo a real reshape.
        """
        axes = _regroup(self.pieces, shape)
        stored = [piece for piece in self.pieces if piece.place]
        if axes is None or [piece for axis in axes for piece in axis if piece.place] != stored:
            return None
        if count_varying(shape) > 1:
            node_holds_them = not stored or tuple(piece.size for piece in sorted(stored, key=_place)) == squeezed(
                self.node.shape
            )
            return axes if node_holds_them and all(len(axis) <= 1 for axis in axes) else None
        return axes if len(shape) == 2 and shape[1] == self.shape[-1] and stored == self.pieces else None

    def memory_order(self) -> list[int]:
        """Axes from outermost to innermost. One with no place of its own follows the axis before it."""
        keys: list[tuple[int, ...]] = []
        for axis in self.axes:
            keys.append(max((piece.place for piece in axis if piece.place), default=keys[-1] if keys else ()))
        return sorted(range(self.rank), key=keys.__getitem__)

    def grouping(self, axes: Iterable[int], may_join: Callable[[int, int], bool]) -> list[list[int]]:
        """These axes in memory order, grouped as the node groups them wherever `may_join(first, next)` allows.

        XNNPACK copies at a reshape whose input or output has several readers, so keeping the node's shape pays.
        """
        wanted = set(axes)
        order = [axis for axis in self.memory_order() if axis in wanted]
        node_cuts = set(itertools.accumulate(self.node.shape, operator.mul, initial=1))
        for cuts in (node_cuts, set()):
            groups: list[list[int]] = []
            passed: Size = 1
            for axis in order:
                if groups and passed not in cuts and not self.is_rigid and may_join(groups[-1][0], axis):
                    groups[-1].append(axis)
                else:
                    groups.append([axis])
                passed = passed * self.shape[axis]
            if len(groups) <= MAX_RANK:
                break
        if self._sizes(groups) == squeezed(self.node.shape) and self.node.rank <= MAX_RANK:
            filled = iter(groups)
            return [[] if size == 1 else next(filled) for size in self.node.shape]
        return groups

    def stored(self, groups: Groups) -> Node:
        """A node with one axis for each group. Axes in no group are flattened at the end."""
        order = _completed(groups, self.rank)
        rest = product(self.shape[axis] for axis in order[sum(map(len, groups)) :])
        return self.permute(order).reshape(self._sizes(groups) + squeezed([rest])).contiguous()

    def contiguous(self) -> Node:
        """A node of exactly this shape, in row-major order."""
        nodes.within_rank(self.shape)
        if any(not piece.place for piece in self.pieces):
            return self._broadcast()
        runs = self._merged(self.pieces)
        if len(runs) <= 1:
            return nodes.reshape(self.node, self.shape)
        return nodes.reshape(self._transposed_as_it_is() or self._transposed(runs), self.shape)

    def coalesced(self) -> Tensor:
        return Tensor(self.node, tuple(tuple(self._merged(axis)) for axis in self.axes))

    def _sizes(self, groups: Groups) -> Shape:
        return tuple(product(self.shape[axis] for axis in group) for group in groups)

    def _merged(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Neighbours that are neighbours in memory too, joined."""
        places = sorted(piece.place for piece in self.pieces if piece.place)
        following = dict(itertools.pairwise(places)) | {(): ()}
        merged: list[Piece] = []
        for i, piece in enumerate(pieces):
            if i and following.get(pieces[i - 1].place) == piece.place:
                merged[-1] = Piece(merged[-1].size * piece.size, merged[-1].place)
            else:
                merged.append(piece)
        return merged

    def _transposed_as_it_is(self) -> Node | None:
        """A transpose of the node's own axes, if one gives this order."""
        in_memory = sorted(self.pieces, key=_place)
        position = {piece.place: i for i, piece in enumerate(self.pieces)}
        starts = {}
        for axis, size in enumerate(self.node.shape):
            held: list[Piece] = []
            while in_memory and largest(product(piece.size for piece in held)) < largest(size):
                held.append(in_memory.pop(0))
            positions = [position[piece.place] for piece in held]
            if product(piece.size for piece in held) != size or any(
                b != a + 1 for a, b in itertools.pairwise(positions)
            ):
                return None
            if held:
                starts[axis] = positions[0]
        filled = sorted(starts, key=starts.__getitem__)
        units = [axis for axis in range(self.node.rank) if axis not in starts]
        if self.rank == self.node.rank and len(filled) == len(squeezed(self.shape)):
            return nodes.transpose(self.node, [(units if size == 1 else filled).pop(0) for size in self.shape])
        return nodes.transpose(self.node, units + filled)

    def _transposed(self, runs: list[Piece]) -> Node:
        node, current = self.node, sorted(runs, key=_place)
        # Too many runs for one transpose: put the first few in their places, one at a time.
        settled = max(0, len(runs) - MAX_RANK + 1) if len(runs) > MAX_RANK else 0
        for i in range(settled):
            at = current.index(runs[i])
            parts = current[:i], current[i:at], [runs[i]], current[at + 1 :]
            node = nodes.transpose(nodes.reshape(node, [product(r.size for r in part) for part in parts]), (0, 2, 1, 3))
            current.insert(i, current.pop(at))
        lead = [product(run.size for run in runs[:settled])] if settled else []
        current, runs = current[settled:], runs[settled:]
        node = nodes.reshape(node, lead + [run.size for run in current])
        return nodes.transpose(node, [0] * len(lead) + [len(lead) + current.index(run) for run in runs])

    def _broadcast(self) -> Node:
        if self.is_rigid:
            # Axes that are broadcast only in part are filled while the tensor can still be reshaped.
            core = self.unexpanded()
            if core.shape != self.shape:
                node = core.contiguous()
                for axis, size in enumerate(self.shape):
                    node = _repeat(node, axis, size) if node.shape[axis] != size else node
                return node
        sizes = [piece.size for piece in self.pieces]
        at = max(i for i, piece in enumerate(self.pieces) if not piece.place)
        rest = Tensor(self.node, tuple((piece,) for i, piece in enumerate(self.pieces) if i != at))
        node = rest.reshape((product(sizes[:at]), 1, product(sizes[at + 1 :]))).contiguous()
        return nodes.reshape(_repeat(node, 1, sizes[at]), self.shape)


def _repeat(node: Node, axis: int, times: Size) -> Node:
    if times in CONCATENATE_BY_COUNT and not node.is_constant:
        return nodes.concatenate([node] * largest(times), axis)
    zeros = nodes.reshape(nodes.zeros(times), replaced((1,) * node.rank, axis, times))
    return nodes.convert(nodes.binary(Op.Add, nodes.convert(node, FLOAT), zeros), node.type)


def _place(piece: Piece) -> tuple[int, ...]:
    return piece.place


def _completed(groups: Groups, rank: int) -> list[int]:
    named = [axis for group in groups for axis in group]
    return named + [axis for axis in range(rank) if axis not in named]


def _regroup(pieces: Sequence[Piece], shape: Shape) -> tuple[Axis, ...] | None:
    """The pieces dealt out to the axes of `shape`, split where needed, or None if a cut falls inside a piece."""
    pending = list(reversed(pieces))
    axes = []
    for size in shape:
        axis = []
        while size != 1:
            if not pending:
                return None
            piece = pending.pop()
            if not divides(piece.size, size):
                if not divides(size, piece.size):
                    return None
                pending.append(Piece(piece.size // size, piece.place and (*piece.place, 1)))
                piece = Piece(size, piece.place and (*piece.place, 0))
            axis.append(piece)
            size = size // piece.size
        axes.append(tuple(axis))
    return tuple(axes)
