"""Slices, joins and padding."""

import itertools

from xnnlower.backend.builder import movement
from xnnlower.backend.builder.elementwise import as_tensor
from xnnlower.backend.builder.ends import MOST_MARKED, stretch
from xnnlower.backend.builder.movement import concatenate, gather, narrow, static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import stepped
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir.sizes import Size, Varying, largest, pointwise, product, shape_of, smallest
from xnnlower.backend.operators.arguments import Result, axis_of, rounded
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of

_FIXED_BOUNDS = (
    "on a dynamic axis, each bound has a fixed distance from the start or the end; "
    f"beside another dynamic axis, at most {MOST_MARKED} last elements are taken"
)
_LONGEST_FLIP = 256


def _position(index: Size | None, size: Size) -> Size:
    return pointwise(lambda i, n: slice(i, None).indices(max(n, 0))[0], index or 0, size)


@lowers(aten.slice_copy.Tensor, traits=Trait.MOVES, ignored=["end"], limits=_FIXED_BOUNDS, dynamic_sizes=["start"])
def take_slice(x: Tensor, dim: int, start: Size | None, step: int, out: Result) -> Tensor:
    axis = axis_of(x, dim)
    first = start if isinstance(start, int) and start >= 0 else _position(start, x.shape[axis])
    if step == 1:
        return stretch(x, axis, first, out.shape[axis])
    if isinstance(first, Varying):
        x, first = stretch(x, axis, first, x.shape[axis] - first), 0
    return stepped(x, axis, first, out.shape[axis], step)


@lowers(aten.select_copy.int, traits=Trait.MOVES, limits=_FIXED_BOUNDS, dynamic_sizes=["index"])
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(x, dim)
    return stretch(x, axis, index if largest(index) >= 0 else x.shape[axis] + index, 1).squeeze(axis)


@lowers(aten.split_with_sizes_copy.default, traits=Trait.MOVES, limits=_FIXED_BOUNDS, dynamic_sizes=["split_sizes"])
def split(x: Tensor, split_sizes: list[Size], dim: int) -> list[Tensor]:
    starts = itertools.accumulate(split_sizes, initial=0)
    return [stretch(x, axis_of(x, dim), start, size) for start, size in zip(starts, split_sizes, strict=False)]


@lowers(aten.cat.default, traits=Trait.MOVES)
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    return concatenate(tensors, axis_of(tensors[0], dim))


@lowers(aten.slice_scatter.default, traits=Trait.MOVES, ignored=["end"], limits=_FIXED_BOUNDS)
def assign_slice(x: Tensor, src: Tensor, dim: int, start: int | None, step: int) -> Tensor:
    axis = axis_of(x, dim)
    size, count = x.shape[axis], src.shape[axis]
    first = _position(start, size)
    if step > 1 and count != 1:
        first, count = static(first, "a slice's start"), static(count, "a slice with a step")
        # Where every step is whole, the new elements are one column of a matrix.
        rows = movement.pad(x, axis, -first, first + count * step - static(size, "a slice with a step"))
        rows = rows.reshape((*x.shape[:axis], count, step, *x.shape[axis + 1 :]))
        woven = concatenate([src.unsqueeze(axis + 1), narrow(rows, axis + 1, 1, step - 1)], axis + 1)
        src = woven.reshape((*x.shape[:axis], count * step, *x.shape[axis + 1 :]))
        count = (count - 1) * step + 1
        src = narrow(src, axis, 0, count)
    before = [narrow(x, axis, 0, first)] if first != 0 else []
    after = [stretch(x, axis, first + count, size - first - count)] if first + count != size else []
    return concatenate([*before, src, *after], axis)


@lowers(aten.select_scatter.default, traits=Trait.MOVES | Trait.PRESERVED, limits=_FIXED_BOUNDS)
def assign_element(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return assign_slice(x, src.unsqueeze(axis_of(x, dim)), dim, index, 1)


@lowers(aten.constant_pad_nd.default, traits=Trait.MOVES)
def constant_pad(x: Tensor, pad: list[int], value: float, out: Result) -> Tensor:
    value = rounded(value, out.dtype)
    for i in range(len(pad) // 2):
        axis, before, after = x.rank - 1 - i, pad[2 * i], pad[2 * i + 1]
        if largest(x.shape[axis]) + min(before, 0) + min(after, 0) <= 0:
            return as_tensor(value).expand(out.shape)
        x = movement.pad(x, axis, before, after, value)
    return x


@lowers(aten.roll.default, traits=Trait.MOVES | Trait.PRESERVED, limits=_FIXED_BOUNDS)
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return roll(x.reshape([product(x.shape)]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(x, dim)
        size = x.shape[axis]
        if isinstance(size, Varying) and abs(shift) > smallest(size):
            raise NeedsStaticSize("it may roll by more than the axis is long")
        if tail := shift % size if isinstance(size, int) else size + shift if shift < 0 else shift:
            x = concatenate([stretch(x, axis, size - tail, tail), narrow(x, axis, 0, size - tail)], axis)
    return x


_SHORT_AXES = Constraint(
    f"flipped axes are static and at most {_LONGEST_FLIP} long",
    lambda call: all(
        largest((shape_of(value_of(call.arguments["x"])) or (1,))[dim]) <= _LONGEST_FLIP
        for dim in call.arguments["dims"]
    ),
    f"flipping an axis longer than {_LONGEST_FLIP} takes too many slices",
)


@lowers(aten.flip.default, traits=Trait.MOVES, constraints=[_SHORT_AXES])
def flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.rank else []:
        x = gather(x, axis_of(x, dim), range(static(x.shape[dim], "a flip"))[::-1])
    return x
