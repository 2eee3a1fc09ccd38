"""Axis sizes, static or dynamic.

A dynamic size is a table of its values, with one axis for each of torch's symbols that it depends on. Arithmetic is
pointwise, and a result that is the same everywhere is a plain int. So two spellings of one size compare equal, what
holds in the table holds at run time, and nothing here can put a guard on a symbol.

A table covers every combination of values while there are at most 65,536. Beyond that it has the corners, the stretches
next to them, and points between.

A symbol that is counted at run time, such as the rows that a mask picks, is like any other, but may be zero.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from xnnlower.backend.errors import Unsupported

_MOST_POINTS, _SAMPLED_POINTS = 2**16, 2**13
_UNBOUNDED = 2**24
_MOST_SYMBOLS = 8


class _Symbol(NamedTuple):
    name: str
    example: int
    lowest: int
    values: int
    is_counted: bool


def _quotient(dividend: int, divisor: int) -> int | None:
    """Any number of empty parts make an empty whole. A table then takes the count from where they are not empty."""
    return None if dividend == divisor == 0 else dividend // divisor


def _arithmetic(function: Callable[[int, int], Any], swapped: bool = False) -> Callable[[Varying, Size], Size]:
    return lambda size, other: pointwise(function, *((other, size) if swapped else (size, other)))


class Varying:
    """A size that changes at run time."""

    def __init__(self, symbols: tuple[_Symbol, ...], table: np.ndarray) -> None:
        self.symbols, self.table = symbols, table
        self.smallest, self.largest = table.min(), table.max()
        self._hash = hash((symbols, *table[(slice(2),) * table.ndim].flat))

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Varying) or self._hash != other._hash:
            return self is other
        common = tuple(map(slice, map(min, self.table.shape, other.table.shape)))
        return self.symbols == other.symbols and np.array_equal(self.table[common], other.table[common])

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{self.smallest}..{self.largest}"

    def __abs__(self) -> Size:
        return pointwise(abs, self)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, swapped=True)
    __floordiv__ = _arithmetic(_quotient)
    __rfloordiv__ = _arithmetic(_quotient, swapped=True)


Size = int | Varying
Shape = tuple[Size, ...]


def pointwise(function: Callable[..., int], *sizes: Size) -> Size:
    return function(*sizes) if all(isinstance(size, int) for size in sizes) else _tabulated(function, *sizes)


@functools.lru_cache(maxsize=2048)
def _tabulated(function: Callable[..., int], *sizes: Size) -> Size:
    varying = [size for size in sizes if isinstance(size, Varying)]
    lengths = _lengths({symbol for size in varying for symbol in size.symbols})
    for size in varying:
        lengths |= {symbol: min(lengths[symbol], n) for symbol, n in zip(size.symbols, size.table.shape, strict=True)}

    def aligned(size: Varying) -> np.ndarray:
        return size.table[tuple(slice(n) if symbol in size.symbols else None for symbol, n in lengths.items())]

    table = np.frompyfunc(function, len(sizes), 1)(*(aligned(x) if isinstance(x, Varying) else x for x in sizes))
    is_open = np.equal(table, None) if function is _quotient else np.zeros(table.shape, bool)  # type: ignore[call-overload]
    kept = [axis for axis in range(table.ndim) if ((table != table.take([0], axis)) & ~is_open).any()]
    table[is_open] = 0
    table = table[tuple(slice(None) if axis in kept else 0 for axis in range(table.ndim))]
    return Varying(tuple(list(lengths)[axis] for axis in kept), table) if kept else table


def _lengths(symbols: set[_Symbol]) -> dict[_Symbol, int]:
    """How many of each symbol's values a table of them all has."""
    room = _MOST_POINTS if math.prod(symbol.values for symbol in symbols) <= _MOST_POINTS else _SAMPLED_POINTS
    lengths = {}
    for done, symbol in enumerate(sorted(symbols, key=lambda symbol: symbol.values)):
        lengths[symbol] = min(symbol.values, max(3, round(room ** (1 / (len(symbols) - done)))))
        room = max(1, room // lengths[symbol])
    return dict(sorted(lengths.items()))


@functools.lru_cache(maxsize=64)
def _values(symbol: _Symbol) -> Size:
    """The most telling first, since a table of several symbols may have room only for the start of the list."""
    span, length = range(symbol.lowest, symbol.lowest + symbol.values), _lengths({symbol})[symbol]
    between = random.Random(0).choices(span, k=length)
    turns = itertools.chain.from_iterable(zip(span, reversed(span), between, strict=False))
    values = list(dict.fromkeys([symbol.example, *turns]))[:length]
    return Varying((symbol,), np.array(values, dtype=object)) if length > 1 else values[0]


def always(condition: Callable[..., bool], *sizes: Size) -> bool:
    return pointwise(condition, *sizes) == 1


def _divides(divisor: int, size: int) -> bool:
    return size % divisor == 0 if divisor > 0 else size == divisor == 0


def divides(divisor: Size, size: Size) -> bool:
    return always(_divides, divisor, size)


def example(size: Size) -> int:
    """For estimates of cost. Whether a lowering is right must never depend on it."""
    return size.table.flat[0] if isinstance(size, Varying) else size


def smallest(size: Size) -> int:
    """Errs on the low side. torch raises a lower bound of 1 to 2, and the runtime still takes 1."""
    if isinstance(size, int):
        return size
    if may_be_empty(size):
        return 0
    return 1 if any(x.lowest == 2 and not x.is_counted for x in size.symbols) else max(size.smallest, 1)


def is_counted(size: Size) -> bool:
    return isinstance(size, Varying) and any(symbol.is_counted for symbol in size.symbols)


def may_be_empty(size: Size) -> bool:
    return isinstance(size, Varying) and size.smallest < 1 and is_counted(size)


def largest(size: Size) -> int:
    return size.largest if isinstance(size, Varying) else size


def planned(size: Size) -> int:
    """What ExecuTorch makes room for. Without a bound, that is the example's size."""
    is_unbounded = isinstance(size, Varying) and any(x.lowest + x.values > _UNBOUNDED for x in size.symbols)
    return example(size) if is_unbounded else largest(size)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def count_varying(shape: Iterable[Size]) -> int:
    return sum(isinstance(size, Varying) for size in shape)


def example_shape(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(example, shape))


def squeezed(shape: Iterable[Size]) -> Shape:
    return tuple(size for size in shape if size != 1)


def replaced(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(size_of, tensor.shape))


def size_of(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    names = sorted(size.node.expr.free_symbols, key=str)
    if len(names) > _MOST_SYMBOLS:
        raise Unsupported(f"a size depends on more than {_MOST_SYMBOLS} others", "Nothing, unless it is slow.")
    symbols = [_symbol(name, size.node.shape_env) for name in names]
    return pointwise(_formula(size.node.expr, tuple(symbol.example for symbol in symbols)), *map(_values, symbols))


def _symbol(symbol: sympy.Symbol, shape_env: Any) -> _Symbol:
    if symbol in shape_env.backed_var_to_val:
        span = symbol_range(symbol, shape_env, _UNBOUNDED)
        return _Symbol(str(symbol), int(shape_env.backed_var_to_val[symbol]), span.start, len(span), False)
    bounds = shape_env.var_to_range[symbol]
    if not -_UNBOUNDED < bounds.lower <= bounds.upper < _UNBOUNDED:
        raise Unsupported("a size depends on the data, and has no bound", "Bound it with torch._check(size <= ...).")
    lowest, highest = int(bounds.lower), int(bounds.upper)
    return _Symbol(str(symbol), min(highest, max(2, (lowest + highest) // 2)), lowest, highest + 1 - lowest, True)


def symbol_range(symbol: sympy.Symbol, shape_env: Any, unbounded: int | None = None) -> range:
    """The values of a symbol. Without a bound they end at `unbounded`, or at the example's, as in ExecuTorch's plan."""
    bounds = shape_env.var_to_range[symbol]
    upper = bounds.upper if bounds.upper < _UNBOUNDED else unbounded or shape_env.backed_var_to_val[symbol]
    return range(max(int(bounds.lower), 1), int(upper) + 1)


def evaluated(size: int | torch.SymInt, point: Mapping[sympy.Symbol, int]) -> int:
    return int(size.node.expr.subs(point)) if isinstance(size, torch.SymInt) else size


@functools.lru_cache(maxsize=2048)
def _formula(expression: sympy.Expr, examples: tuple[int, ...]) -> Callable[..., int]:
    symbols = sorted(expression.free_symbols, key=str)
    function = sympy.lambdify(symbols, expression, [{"math": math, "torch": torch}], PythonPrinter())

    def value(*point: int) -> int:
        try:
            return int(function(*point))
        except ZeroDivisionError:
            return int(function(*examples))  # The program's guards exclude this point.

    return value


def is_size(value: object) -> bool:
    return isinstance(value, int | torch.SymInt)


def largest_divisor(size: int, most: int) -> int:
    return max((n for n in range(1, most + 1) if size % n == 0), default=1)
