"""Images and WAV files as inputs. A file's contents say which it is, and the input's type and shape how to read it."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from xnnlower.support.errors import failing_as

_NUMPY = re.compile(rb"\x93NUMPY|PK")
_WAVE = re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL)


def is_wave(path: Path) -> bool:
    return bool(_WAVE.match(_start_of(path)))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(12)


@dataclasses.dataclass(frozen=True)
class Media:
    """A file that is read only once its input is known."""

    path: Path
    reader: Callable[[Path, np.dtype, Sequence[range], str], tuple[np.ndarray, list[str]]]

    @staticmethod
    def of(path: Path) -> "Media | None":
        """None for any other file. The readers are slow to import, so numpy's files get by without them."""
        if _NUMPY.match(_start_of(path)):
            return None
        if is_wave(path):
            from xnnlower.support.sounds import read_sound

            return Media(path, read_sound)
        from xnnlower.support.images import is_image, read_image

        return Media(path, read_image) if is_image(path) else None

    def read(self, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, list[str]]:
        """The array, in the smallest batch that the input takes, and notes on what was assumed."""
        with failing_as(f"can't read {self.path}"):
            array, notes = self.reader(self.path, dtype, sizes, label)
        leading = [axis[0] for axis in sizes[: len(sizes) - array.ndim]]
        return np.broadcast_to(array, (*leading, *array.shape)).copy(), notes
