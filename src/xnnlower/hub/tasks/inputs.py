"""Reads photographs, recordings and text as people have them. Imports no torch."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from xnnlower.hub.tasks.forms import Medium
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.folders import files_in
from xnnlower.support.images import is_image, read_photograph
from xnnlower.support.media import is_wave
from xnnlower.support.sounds import read_recording

# A frame of uint8[height, width, 3], float32 samples at the model's rate, a text, or a query and a document.
Given = Any

_KINDS = {
    Medium.PHOTOGRAPH: (is_image, "image"),
    Medium.RECORDING: (is_wave, "WAV file"),
    Medium.TEXT: (lambda path: path.suffix.lower() in (".txt", ".tsv"), ".txt or .tsv file"),
}
_TEXTS = [
    "The train from Lisbon reached Madrid two hours late, and nobody told us why.",
    "What a wonderful book!",
    "Summarize: Owls hunt at night. Their soft feathers make no sound, so a mouse in the snow never hears them come.",
]


def listed(inputs: Any, medium: Medium, notes: list[str]) -> list[Any]:
    """Paths, arrays and texts, with each folder's files in its place. A query is paired with each document."""
    items = _items(inputs)
    if not items:
        raise ToolError(f"give at least one {medium}")
    if medium in (Medium.PHOTOGRAPH, Medium.RECORDING):
        return [path for item in items for path in _files(item, medium, notes)]
    for item in items:
        if not isinstance(item, str) or not item.strip():
            got = "an empty one" if isinstance(item, str) else f"a {type(item).__name__}"
            raise ToolError(f"this model takes a text, and got {got}")
        if any("\ud800" <= character <= "\udfff" for character in item):
            raise ToolError(f"the text {item!a} is not in the terminal's encoding")
        if os.path.isfile(item):
            notes.append(f"Took {item} as the text itself, and not as the name of a file.")
    if medium is Medium.TEXT:
        return items
    if len(items) < 2:
        raise ToolError("this model ranks documents: give a query, and then at least one document")
    return [(items[0], document) for document in items[1:]]


def read(item: Any, medium: Medium, rate: int | None, notes: list[str]) -> Given:
    """One of those that `listed` gave."""
    if medium in (Medium.TEXT, Medium.PAIR):
        return item
    if not isinstance(item, Path):
        return _frame(item) if medium is Medium.PHOTOGRAPH else _samples(item)
    with failing_as(f"can't read {item}"):
        if medium is Medium.PHOTOGRAPH:
            return np.asarray(read_photograph(item, notes))
        assert rate is not None
        return read_recording(item, rate, notes)


def within(frame: np.ndarray, least: Any, most: Any) -> np.ndarray:
    """With its height and width in these bounds, and its proportions as far as they allow."""
    shape = np.array(frame.shape[:2])
    height, width = (int(size) for size in (shape / max(1, *(shape / most))).round().clip(least, most))
    if (height, width) == frame.shape[:2]:
        return frame
    return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))


def calibration_items(calibration: Any, medium: Medium, notes: list[str]) -> list[Any]:
    """As `listed` gives them. Text comes in files, with a sample on each line."""
    if medium in (Medium.PHOTOGRAPH, Medium.RECORDING):
        return listed(calibration, medium, notes)
    if not all(isinstance(item, str | os.PathLike) for item in _items(calibration)):
        raise ToolError("give calibration text in files, with a sample on each line")
    paths = [path for item in _items(calibration) for path in _files(item, Medium.TEXT, notes)]
    if not (samples := [sample for path in paths for sample in _lines(path, medium)]):
        raise ToolError("the calibration data is empty")
    return samples


def built_in(medium: Medium) -> list[Any]:
    """As `listed` gives them."""
    if medium is Medium.PHOTOGRAPH:
        from skimage import data

        # "coffee" is by Rachel Michetti, and "chelsea" by Stefan van der Walt. Both are CC0.
        return [data.coffee(), data.chelsea()]
    if medium is Medium.RECORDING:
        return [Path(__file__).with_name("sentence.wav")]  # Spoken by espeak-ng.
    return list(_TEXTS) if medium is Medium.TEXT else [("When do owls hunt?", text) for text in _TEXTS]


def _items(inputs: Any) -> list[Any]:
    is_one = isinstance(inputs, str | bytes) or hasattr(inputs, "shape") or not isinstance(inputs, Iterable)
    return [inputs] if is_one else list(inputs)


def _files(item: Any, medium: Medium, notes: list[str]) -> list[Any]:
    if not isinstance(item, str | os.PathLike):
        return [item]
    path, (is_wanted, kind) = Path(item), _KINDS[medium]
    if os.path.isdir(path):
        paths, skipped = files_in(path, is_wanted, kind)
        notes += skipped
        return paths
    if not os.path.isfile(path):
        raise ToolError(
            f"there is no file {item}" + ("" if medium is Medium.TEXT else f"; this model takes a {medium}")
        )
    with failing_as(f"can't read {item}"):
        if medium is not Medium.TEXT and not is_wanted(path):
            raise ToolError(f"this model takes a {medium}, and {item} is no {kind} that can be read")
    return [path]


def _lines(path: Path, medium: Medium) -> Iterator[Any]:
    with failing_as(f"can't read {path} as UTF-8"):
        lines = path.read_text("utf-8-sig").split("\n")
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ToolError(f"{path} is not text in UTF-8")
        if line.strip() and medium is Medium.TEXT:
            yield line
        elif line.strip():
            query, tab, document = line.partition("\t")
            if not tab:
                raise ToolError(f"line {number} of {path} needs a tab between its query and its document")
            yield query, document


def _frame(item: Any) -> np.ndarray:
    frame = np.asarray(item.convert("RGB") if isinstance(item, Image.Image) else item)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        raise ToolError(f"a frame must be uint8[height, width, 3], not {frame.dtype}{list(frame.shape)}")
    return frame


def _samples(item: Any) -> np.ndarray:
    samples = np.asarray(item)
    if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size or not np.isfinite(samples).all():
        raise ToolError(f"a waveform must be one row of finite floats, not {samples.dtype}{list(samples.shape)}")
    return samples.astype(np.float32)
