"""Padding with a tensor's own elements."""

from collections.abc import Sequence

from xnnlower.backend.builder.ends import before_the_last
from xnnlower.backend.builder.movement import concatenate, gather, narrow
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir.sizes import example, product, replaced
from xnnlower.backend.operators.indexing import MOST_RUNS
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers

_NARROW = 16
_GROWS = Constraint(
    f"each side gains 0 to {MOST_RUNS} elements",
    lambda call: all(isinstance(n, int) and 0 <= n <= MOST_RUNS for n in call.arguments["padding"]),
    "its padding crops, is very wide, or is computed at run time",
)


def _from_the_end(x: Tensor, axis: int, distances: Sequence[int]) -> Tensor:
    """The elements that lie this far before the last one."""
    size, count = x.shape[axis], max(distances) + 1
    if isinstance(size, int):
        return gather(x, axis, [size - 1 - distance for distance in distances])
    if count > max(_NARROW + 1, example(product(replaced(x.shape, axis, 1)))):
        raise NeedsStaticSize("for wide padding of few rows, ExecuTorch's own kernel is faster")
    if x.unexpanded().is_rigid:
        return before_the_last(x, axis, distances)
    return gather(narrow(x, axis, size - count, count), axis, [count - 1 - distance for distance in distances])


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
