"""Axis sizes, static or dynamic.

A dynamic size is the tuple of values that it takes at a fixed list of sample points: the example, the bounds, their
neighbours, and points between. Arithmetic is pointwise, and a result that is the same everywhere is a plain int. So
two spellings of one size compare equal, and nothing here can put a guard on one of torch's symbols.
"""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from xnnlower.backend.errors import Unsupported

_SAMPLES = 128
_UNBOUNDED = 2**24


def _arithmetic(function: Callable[[int, int], int], swapped: bool = False) -> Callable[[Varying, Size], Size]:
    return lambda size, other: pointwise(function, *((other, size) if swapped else (size, other)))


class Varying:
    """A size that changes at run time."""

    def __init__(self, samples: tuple[int, ...]) -> None:
        self.samples = samples
        self._hash = hash(samples)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Varying) and self.samples == other.samples

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{min(self.samples)}..{max(self.samples)}"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)


Size = int | Varying
Shape = tuple[Size, ...]


def pointwise(function: Callable[..., int], *sizes: Size) -> Size:
    if all(isinstance(size, int) for size in sizes):
        return function(*sizes)
    columns = [size.samples if isinstance(size, Varying) else (size,) * _SAMPLES for size in sizes]
    return _from_samples(tuple(map(function, *columns)))


def _from_samples(samples: tuple[int, ...]) -> Size:
    return samples[0] if len(set(samples)) == 1 else Varying(samples)


def always(condition: Callable[..., bool], *sizes: Size) -> bool:
    return pointwise(condition, *sizes) == 1


def divides(divisor: Size, size: Size) -> bool:
    return always(lambda d, n: d > 0 and n % d == 0, divisor, size)


def example(size: Size) -> int:
    return size.samples[0] if isinstance(size, Varying) else size


def largest(size: Size) -> int:
    return max(size.samples) if isinstance(size, Varying) else size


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
    environment, expression = size.node.shape_env, size.node.expr
    assert environment is not None
    symbols = []
    for symbol in sorted(expression.free_symbols, key=str):
        if symbol not in environment.backed_var_to_val:
            raise Unsupported("a size depends on the data", "Give the tensor a size that follows from the inputs.")
        bounds = environment.var_to_range[symbol]
        upper = int(bounds.upper) if bounds.upper < _UNBOUNDED else _UNBOUNDED
        symbols.append((symbol, int(environment.backed_var_to_val[symbol]), max(int(bounds.lower), 1), upper))
    return _sample(expression, tuple(symbols))


@functools.lru_cache(maxsize=4096)
def _sample(expression: Any, symbols: tuple[tuple[Any, int, int, int], ...]) -> Size:
    columns = {symbol: _sample_points(str(symbol), *limits) for symbol, *limits in symbols}
    samples: list[int] = []
    for i in range(_SAMPLES):
        point = {symbol: column[i] for symbol, column in columns.items()}
        try:
            samples.append(int(sympy_interp(PythonReferenceAnalysis, point, expression)))
        except ZeroDivisionError:
            # The program's guards exclude this point.
            samples.append(samples[0])
    return _from_samples(tuple(samples))


def _sample_points(name: str, hint: int, lower: int, upper: int) -> list[int]:
    generator = random.Random(name)
    span = range(lower, upper + 1)
    count = _SAMPLES - 3
    points = list(span) if len(span) <= count else [*span[:40], *span[-20:]]
    points += generator.choices(span, k=count - len(points))
    generator.shuffle(points)
    return [hint, lower, upper, *points]


def is_size(value: object) -> bool:
    return isinstance(value, int | torch.SymInt)
