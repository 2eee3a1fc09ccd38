"""A WAV file as the samples that an input takes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.io import wavfile

from xnnlower.runtime.dtypes import is_float
from xnnlower.support.errors import ToolError

_BANDS = range(13, 129)  # From the fewest cepstral coefficients in use to the most mel bands.
_SHORTEST_CLIP = 8000  # Half a second at 16 kHz, and more frames than a model takes at once.


def read_sound(path: Path, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, list[str]]:
    """The last axis of the input, and notes on what was assumed."""
    rate, samples = _one_channel(path)
    if not sizes or _holds_features(sizes, len(samples)) or not (is_float(dtype) or dtype == np.int16):
        raise ToolError(
            f"{label} is no waveform, and does not say which features to take from {path}; "
            "make that step part of the model, or save its result as .npy"
        )
    length = min(max(len(samples), sizes[-1][0]), sizes[-1][-1])
    fitted = ", cut or padded with silence" if length != len(samples) else ""
    samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1) if dtype == np.int16 else samples
    note = f"Read sound as one channel at its own {rate} Hz{fitted}. The model does not say which rate it expects."
    return samples.astype(dtype), [note]


def read_recording(path: Path, rate: int, notes: list[str]) -> np.ndarray:
    """One channel of float32 at this rate."""
    own_rate, samples = _one_channel(path)
    if own_rate != rate:
        from scipy import signal  # Slow to import.

        notes.append(f"Resampled sound from {own_rate} to {rate} Hz.")
        samples = signal.resample_poly(samples, rate, own_rate)
    return samples.astype(np.float32)


def _one_channel(path: Path) -> tuple[int, np.ndarray]:
    """The rate, and samples from -1 to 1."""
    rate, stored = wavfile.read(path)
    if not stored.size:
        raise ToolError(f"{path} is an empty recording")
    if not np.isfinite(stored).all():
        raise ToolError(f"{path} holds samples that are NaN or infinite")
    samples = stored.astype(np.float64)
    if stored.dtype.kind in "iu":
        limits = np.iinfo(stored.dtype)
        samples = 2 * (samples - limits.min) / (limits.max - limits.min + 1) - 1
    return rate, samples.mean(1) if samples.ndim > 1 else samples


def _holds_features(sizes: Sequence[range], samples: int) -> bool:
    """A waveform is [time], [batch, time] or [batch, 1, time].

    That an axis may be 1 proves little: a .pte gives only upper bounds, and a count of frames may be 1 as well.
    """
    *leading, time = sizes
    if any(1 not in axis for axis in leading) or any(axis[-1] > 1 for axis in leading[1:]):
        return True
    if len(leading) == 1 and leading[0][-1] >= _BANDS[0] and len(time) > 1:
        return time[-1] < _SHORTEST_CLIP  # [bands, frames], or the reverse.
    return time[-1] in _BANDS and samples > time[-1]
