"""Fourier transforms in real arithmetic. These functions are traced, so the matrices fold into constants."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch
from torch.nn import functional

# Up to here a transform is one matrix. Beyond, the runtime's own kernel is faster, for the one kind that it can do.
_SHORT = 128
_LARGEST_PRIME = 1024


class Parts(NamedTuple):
    """A complex tensor."""

    real: torch.Tensor
    imag: torch.Tensor

    @staticmethod
    def of(x: "Parts | torch.Tensor") -> "Parts":
        if isinstance(x, Parts):
            return x
        if x.is_complex():
            return Parts(*torch.view_as_real(x.resolve_conj()).unbind(-1))
        return Parts(x.float(), torch.zeros_like(x, dtype=torch.float32))

    def times(self, other: "Parts") -> "Parts":
        return Parts(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)


Signal = Parts | torch.Tensor


def can_transform(length: int | torch.SymInt) -> bool:
    return isinstance(length, int) and max(sympy.primefactors(length), default=1) <= _LARGEST_PRIME


def real_to_complex(x: torch.Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Parts:
    lengths = [x.shape[axis] for axis in dim]
    if onesided and not all(isinstance(n, int) and n <= _SHORT for n in lengths):
        return Parts.of(torch.ops.aten._fft_r2c(x, dim, normalization, onesided))
    kept = lengths[-1] // 2 + 1 if onesided else lengths[-1]
    return complex_to_complex(_along(x, dim[-1], lengths[-1], kept, -1, normalization), dim[:-1], normalization, True)


def complex_to_complex(x: Parts, dim: Sequence[int], normalization: int, forward: bool) -> Parts:
    for axis in dim:
        x = _along(x, axis, x.real.shape[axis], x.real.shape[axis], -1 if forward else 1, normalization)
    return x


def complex_to_real(x: Parts, dim: Sequence[int], normalization: int, last_dim_size: int) -> torch.Tensor:
    x, axis, count = complex_to_complex(x, dim[:-1], normalization, False), dim[-1], last_dim_size // 2 + 1
    # Each bin stands for its mirror image too, but for those that are their own. These have no imaginary part.
    has_mirror = (2 * torch.arange(count) % last_dim_size != 0).float()
    real, imag = (part.movedim(axis, -1)[..., :count] for part in x)
    weighted = Parts(real * (1 + has_mirror), imag * (2 * has_mirror))
    return _along(weighted, -1, last_dim_size, last_dim_size, 1, normalization).real.movedim(-1, axis)


def istft(
    x: Parts,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """ExecuTorch's decomposition has a scatter for each sample of a frame."""
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    left = (n_fft - width) // 2
    window = functional.pad(torch.ones(width) if window is None else window, (left, n_fft - width - left))
    frames = complex_to_real(Parts(x.real.mT, x.imag.mT), [-1], 1 if normalized else 2, n_fft) * window
    signal, envelope = (_overlapped(each, hop) for each in (frames, window.square().expand(frames.shape[-2:])))
    start, filled = n_fft // 2 * center, n_fft + hop * (frames.shape[-2] - 1)
    end = filled - start if length is None else torch.sym_min(start + length, filled)
    signal = signal[..., start:end] / envelope[start:end]
    return signal if length is None else functional.pad(signal, (0, length - signal.shape[-1]))


def _overlapped(frames: torch.Tensor, hop: int) -> torch.Tensor:
    count = math.ceil(frames.shape[-1] / hop)
    padded = functional.pad(frames, (0, count * hop - frames.shape[-1]))
    shifted = [functional.pad(padded[..., i * hop : (i + 1) * hop], (0, 0, i, count - 1 - i)) for i in range(count)]
    return sum(shifted[1:], shifted[0]).flatten(-2)


def _along(x: Signal, axis: int, length: int, kept: int, sign: int, normalization: int) -> Parts:
    rows = Parts(*(part.movedim(axis, -1) for part in x)) if isinstance(x, Parts) else x.movedim(axis, -1)
    result = _transform(rows, length, kept, sign, length ** (-normalization / 2))
    return Parts(*(part.movedim(-1, axis) for part in result))


def _transform(x: Signal, length: int, kept: int, sign: int, scale: float) -> Parts:
    """The first `kept` bins of the last axis, which zeros fill up to `length`."""
    given = (x.real if isinstance(x, Parts) else x).shape[-1]
    # An even factor goes last, so that the middle bin of a real signal gets an imaginary part of exactly zero.
    factors = [n for n in sympy.divisors(length, proper=True)[1:] if n % 2 == length % 2]
    if length <= _SHORT or not factors:
        cos, sin = (scale * part for part in _roots(given, kept, length, sign))
        if isinstance(x, Parts):
            return Parts(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)
        return Parts(x @ cos, x @ sin)
    columns = min(factors, key=lambda n: n + length // n)
    rows = length // columns

    def as_matrix(part: torch.Tensor) -> torch.Tensor:
        return functional.pad(part, (0, length - given)).unflatten(-1, (rows, columns)).mT

    down = _transform(Parts(*map(as_matrix, x)) if isinstance(x, Parts) else as_matrix(x), rows, rows, sign, scale)
    turned = down.times(_roots(columns, rows, length, sign))
    across = _transform(Parts(turned.real.mT, turned.imag.mT), columns, math.ceil(kept / rows), sign, 1.0)
    return Parts(*(part.mT.flatten(-2)[..., :kept] for part in across))


def _roots(rows: int, columns: int, length: int, sign: int) -> Parts:
    """exp(sign * 2 pi i * row * column / length), with exact zeros."""
    steps = torch.arange(rows)[:, None] * torch.arange(columns) % length
    angles = steps.double() * (sign * math.tau / length)
    # ExecuTorch rounds that factor to float32, so only the integers tell where the zeros are.
    quarters = 4 * steps % (2 * length)
    return Parts(
        torch.where(quarters == length, 0, angles.cos()).float(), torch.where(quarters == 0, 0, angles.sin()).float()
    )
