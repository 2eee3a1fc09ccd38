"""Padding with a tensor's own elements."""

from collections.abc import Sequence

from xnnlower.backend.builder.elementwise import subtract
from xnnlower.backend.builder.logic import negated_where
from xnnlower.backend.builder.movement import concatenate, gather, narrow, pad
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.sizes import Size, Varying, example, product, replaced
from xnnlower.backend.operators.indexing import MOST_RUNS
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers

_NARROW = 16
_GROWS = Constraint(
    f"each side gains 0 to {MOST_RUNS} elements",
    lambda call: all(isinstance(n, int) and 0 <= n <= MOST_RUNS for n in call.arguments["padding"]),
    "its padding crops, is very wide, or is computed at run time",
)


def _marks(size: Size, count: int, distance: int) -> Tensor:
    """Zeros, but for `count` ones that end `distance` before the end. No slice counts from there, but padding does."""
    longer = pad(pad(Tensor.of(nodes.zeros(size)), 0, 0, count, 1.0), 0, 0, distance)
    return narrow(longer, 0, count + distance, size)


def _from_the_end(x: Tensor, axis: int, distances: Sequence[int]) -> Tensor:
    """The elements that lie this far before the last one."""
    size = x.shape[axis]
    if not isinstance(size, Varying):
        return gather(x, axis, [size - 1 - distance for distance in distances])
    count = max(distances) + 1
    if count > max(_NARROW + 1, example(product(replaced(x.shape, axis, 1)))):
        raise NeedsStaticSize("for wide padding of few rows, ExecuTorch's own kernel is faster")
    # Zero times an infinity further ahead would be NaN.
    negated = negated_where(_marks(size, count, 0).reshape(replaced((1,) * x.rank, axis, size)), x)
    picks = concatenate([_marks(size, 1, distance).unsqueeze(0) for distance in distances], 0)
    return subtract(0.0, matmul(picks, negated.move_axis(axis, -2)).move_axis(-2, axis))


def _register(kind: str, is_reflected: bool) -> None:
    @lowers(
        *(getattr(aten, f"{kind}_pad{count}d").default for count in (1, 2, 3)),
        traits=Trait.MOVES | Trait.HAS_KERNEL,
        constraints=[_GROWS],
        limits=f"the end of a dynamic axis gains at most {_NARROW} elements, or fewer than the tensor has rows",
    )
    def pad_with_border(x: Tensor, padding: list[int]) -> Tensor:
        for axis, before, after in zip(reversed(range(x.rank)), padding[::2], padding[1::2], strict=False):
            head, tail = ([(i + 1) * is_reflected for i in range(count)] for count in (before, after))
            heads = [gather(narrow(x, axis, 0, head[-1] + 1), axis, head[::-1])] if head else []
            x = concatenate([*heads, x, *([_from_the_end(x, axis, tail)] if tail else [])], axis)
        return x


_register("reflection", is_reflected=True)
_register("replication", is_reflected=False)
