"""The last elements of an axis. Beside another dynamic axis no slice finds them, so a product with marks does."""

from collections.abc import Sequence

from xnnlower.backend.builder.elementwise import subtract
from xnnlower.backend.builder.logic import negated_where
from xnnlower.backend.builder.movement import concatenate, narrow, pad
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.sizes import Size, Varying, replaced

MOST_MARKED = 4


def stretch(x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    """`narrow`, wherever the start lies."""
    distance = x.shape[axis] - start
    if not (isinstance(start, Varying) and x.unexpanded().is_rigid and isinstance(distance, int)):
        return narrow(x, axis, start, length)
    if not isinstance(length, int) or length > MOST_MARKED:
        raise NeedsStaticSize(f"beside another dynamic axis, it takes more than {MOST_MARKED} elements from the end")
    # One at a time, so that an infinity reaches no neighbour.
    return concatenate([before_the_last(x, axis, [distance - 1 - i]) for i in range(length)], axis)


def before_the_last(x: Tensor, axis: int, distances: Sequence[int]) -> Tensor:
    """The elements that lie this far before the last one."""
    size, nearest = x.shape[axis], min(distances)
    # Zero times an infinity further away would be NaN.
    wanted = _marks(size, max(distances) + 1 - nearest, nearest)
    negated = negated_where(wanted.reshape(replaced((1,) * x.rank, axis, size)), x)
    picks = concatenate([_marks(size, 1, distance).unsqueeze(0) for distance in distances], 0)
    return subtract(0.0, matmul(picks, negated.move_axis(axis, -2)).move_axis(-2, axis))


def _marks(size: Size, count: int, distance: int) -> Tensor:
    """Zeros, but for `count` ones that end `distance` before the end. No slice counts from there, but padding does."""
    longer = pad(pad(Tensor.of(nodes.zeros(size)), 0, 0, count, 1.0), 0, 0, distance)
    return narrow(longer, 0, count + distance, size)
