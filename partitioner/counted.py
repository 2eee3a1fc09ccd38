"""Sizes that are counted at run time, such as the rows that a mask picks: where each comes from, and its bounds."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._sympy.value_ranges import ValueRanges

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import location_of, name_of, operator_of, tensors_of, value_of
from xnnlower.backend.reading.constants import marks_of

# A mark on the node that counts. ExecuTorch was told that the count is at least 1, and it is not.
MAY_BE_ZERO = "xnnlower_may_be_zero"
_ASSIGNED = re.compile(r"(\w+) = ")


class UnboundedSizeWarning(UserWarning):
    """ExecuTorch will fail to write the file, with a message that names no line."""


class Count(NamedTuple):
    node: fx.Node  # It gives the number itself, or a tensor with that size.
    axis: int | None
    size: torch.SymInt

    @property
    def symbol(self) -> sympy.Symbol:
        return self.size.node.expr

    @property
    def ranges(self) -> dict[sympy.Symbol, ValueRanges]:
        assert self.size.node.shape_env is not None
        return self.size.node.shape_env.var_to_range

    @property
    def bounds(self) -> ValueRanges:
        return self.ranges[self.symbol]


def counted_symbols(value: Any) -> set[sympy.Symbol]:
    return set(free_unbacked_symbols(value)) if isinstance(value, torch.Tensor | torch.SymInt) else set()


def may_be_zero(size: int | torch.SymInt) -> bool:
    return bool(counted_symbols(size)) and not statically_known_true(size > 0)


def is_bounded(tensor: torch.Tensor) -> bool:
    sizes: list[Any] = [size for size in tensor.shape if counted_symbols(size)]
    return all(size.node.shape_env.bound_sympy(size.node.expr).upper.is_Integer for size in sizes)


def counts_in(program: ExportedProgram) -> list[Count]:
    """Those that the size of some tensor depends on."""
    found: dict[sympy.Symbol, Count] = {}
    used: set[sympy.Symbol] = set()
    for node in all_nodes(program.graph_module):
        sizes: list[tuple[int | None, Any]] = [each for x in tensors_of(node) for each in enumerate(x.shape)]
        used.update(*(counted_symbols(size) for _, size in sizes))
        for axis, size in sizes if isinstance(value_of(node), torch.Tensor) else [(None, value_of(node))]:
            if counted_symbols(size) and size.node.expr.is_Symbol:
                found.setdefault(size.node.expr, Count(node, axis, size))
    return [count for symbol, count in found.items() if symbol in used]


def warn_of_unbounded_counts(program: ExportedProgram) -> None:
    for count in counts_in(program):
        # A suppression that is still there has been refused, and no bound would help.
        if not count.bounds.upper.is_Integer and operator_of(count.node) != "nms":
            warnings.warn(_missing_bound(count), UnboundedSizeWarning, stacklevel=3)


def _missing_bound(count: Count) -> str:
    path, line, code = location_of(count.node)
    assigned = _ASSIGNED.match(code)
    name = assigned[1] if assigned else "count" if count.axis is None else "result"
    size = name if count.axis is None else f"{name}.shape[{count.axis}]"
    place = f"{path}:{line} (`{code}`)" if path else count.node.name
    return (
        f"{name_of(count.node)} at {place} gives a size that depends on the data and has no upper bound, so ExecuTorch "
        f"cannot plan its memory. Add `torch._check({size} <= 1000)` after it, with the most that you expect."
    )


def restore_zeros(program: ExportedProgram) -> list[Count]:
    """Lets the marked counts be zero again, and returns them. ExecuTorch's later passes make symbols of their own."""
    marked = [x for x in counts_in(program) if marks_of(x.node).get(MAY_BE_ZERO) and x.bounds.lower == 1]
    for count in marked:
        count.ranges[count.symbol] = ValueRanges(0, count.bounds.upper)
    return marked


@contextlib.contextmanager
def with_zeros(program: ExportedProgram) -> Iterator[None]:
    marked = restore_zeros(program)
    try:
        yield
    finally:
        for count in marked:
            count.ranges[count.symbol] = ValueRanges(1, count.bounds.upper)
