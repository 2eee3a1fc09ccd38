"""Images and WAV files as inputs, where the input's dtype and shape say how to read them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xnnlower.runtime.dtypes import is_float
from xnnlower.support.errors import ToolError, failing_as

_IMAGES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
SUFFIXES = (*_IMAGES, ".wav")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_INSTEAD = "make that step part of the model, or save its result as .npy"


@dataclasses.dataclass(frozen=True)
class Media:
    """A file that is read only once its input is known."""

    path: Path

    def read(self, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, str]:
        """The array, and a note on what was assumed."""
        with failing_as(f"can't read {self.path}"):
            return (_image if self.path.suffix.lower() in _IMAGES else _sound)(self.path, dtype, sizes, label)


def _image(path: Path, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, str]:
    from PIL import Image, ImageOps  # Slow to import.

    if dtype != np.uint8:
        raise ToolError(f"{label} is {dtype}, which does not say how to normalize the pixels of {path}; {_INSTEAD}")
    is_channel = [len(axis) == 1 and axis[0] in _MODES for axis in sizes]
    if len(sizes) not in (3, 4) or is_channel[-1] == is_channel[-3]:
        raise ToolError(f"the shape of {label} does not say which axes are the height, width and channels of {path}")
    heights, widths, channels = sizes[-3:] if is_channel[-1] else (*sizes[-2:], sizes[-3])
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Converting would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image, size = image.convert(_MODES[channels[0]]), (_nearest(image.width, widths), _nearest(image.height, heights))
    note = f"Read images as {image.mode}" + (f", stretched to fit {label}." if size != image.size else ".")
    pixels = np.atleast_3d(np.array(image.resize(size, Image.Resampling.BILINEAR)))
    return _with_batch(pixels if is_channel[-1] else pixels.transpose(2, 0, 1), sizes), note


def _sound(path: Path, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, str]:
    from scipy.io import wavfile  # Slow to import.

    if not sizes or any(1 not in axis for axis in sizes[:-1]) or not (is_float(dtype) or dtype == np.int16):
        raise ToolError(f"{label} is no waveform, and does not say which features to take from {path}; {_INSTEAD}")
    rate, stored = wavfile.read(path)
    samples = stored.astype(np.float64)
    if stored.dtype.kind in "iu":
        limits = np.iinfo(stored.dtype)
        samples = 2 * (samples - limits.min) / (limits.max - limits.min + 1) - 1
    samples = samples.mean(1) if samples.ndim > 1 else samples
    length = _nearest(len(samples), sizes[-1])
    fitted = ", cut or padded with silence" if length != len(samples) else ""
    samples = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    samples = (samples * 2**15).round().clip(-(2**15), 2**15 - 1) if dtype == np.int16 else samples
    note = f"Read sound as one channel at its own {rate} Hz{fitted}. The model does not say which rate it expects."
    return _with_batch(samples.astype(dtype), sizes), note


def _nearest(size: int, allowed: range) -> int:
    return min(max(size, allowed[0]), allowed[-1])


def _with_batch(array: np.ndarray, sizes: Sequence[range]) -> np.ndarray:
    leading = [axis[0] for axis in sizes[: len(sizes) - array.ndim]]
    return np.broadcast_to(array, (*leading, *array.shape)).copy()
