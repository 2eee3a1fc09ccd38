"""Reads inputs as numpy users save them, and fits them to what a model takes."""

import dataclasses
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xnnlower.runtime.dtypes import is_float
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath
from xnnlower.support.folders import inputs_in
from xnnlower.support.media import Media

# A .npy, .npz, image or WAV file, an array or tensor, a mapping of them by name, or a sequence of any of these.
Inputs = Any
# Each array has its name, or "" if it has only a position.
Arrays = list[tuple[str, np.ndarray | Media]]

_POSITIONAL = re.compile(r"arr_(\d+)")  # How numpy.savez names the arrays that were given no name.


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor that a model takes."""

    name: str  # Empty if the file does not record it.
    dtype: np.dtype
    sizes: tuple[range, ...]  # What each axis may be.

    def takes(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.sizes) and all(
            size in sizes for size, sizes in zip(shape, self.sizes, strict=True)
        )

    @property
    def shape_text(self) -> str:
        axes = (str(sizes.start) if len(sizes) == 1 else f"{sizes.start}..{sizes[-1]}" for sizes in self.sizes)
        return f"[{', '.join(axes)}]"


def with_folders_listed(inputs: Inputs, notes: list[str]) -> Inputs:
    """Each folder is replaced by its arrays, images and sounds."""
    if isinstance(inputs, str | os.PathLike) and os.path.isdir(inputs):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple):
        return inputs
    listed = []
    for item in inputs:
        is_folder = isinstance(item, str | os.PathLike) and os.path.isdir(item)
        found, skipped = inputs_in(Path(item)) if is_folder else ([item], [])
        listed += found
        _note_once(notes, *skipped)
    return listed


def read_arrays(inputs: Inputs) -> Arrays:
    if isinstance(inputs, str | os.PathLike):
        return _read_file(inputs)
    if isinstance(inputs, Mapping):
        return [(name, _as_array(value)) for name, value in inputs.items()]
    if isinstance(inputs, list | tuple):
        return [array for item in inputs for array in read_arrays(item)]
    return [("", _as_array(inputs))]


def _as_array(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    from xnnlower.support.tensors import to_numpy  # The caller has a tensor, so torch is loaded already.

    return to_numpy(value)


def _read_file(path: FilePath) -> Arrays:
    try:
        if media := Media.of(Path(path)):
            return [("", media)]
        with open(path, "rb") as file:
            content = np.load(file)
            if isinstance(content, np.ndarray):
                return [("", content)]
            members = {name: content[name] for name in content.files}
    except OSError as error:
        raise ToolError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        if "Object arrays" in str(error):
            raise ToolError(f"{path} is not a .npy or .npz file of numbers: it holds Python objects") from error
        kinds = "a .npy or .npz file, nor a WAV file, nor an image that Pillow reads"
        raise ToolError(f"can't read {path}: it is damaged, or it is not {kinds}") from error
    if not all(isinstance(member, np.ndarray) for member in members.values()):
        raise ToolError(f"{path} is not a .npz file but another archive; save inputs with numpy.save or numpy.savez")
    positions = {int(match[1]): name for name in members if (match := _POSITIONAL.fullmatch(name))}
    positional = [("", members.pop(positions[position])) for position in sorted(positions)]
    return [*positional, *members.items()]


def fit(arrays: Arrays, slots: Sequence[Slot], notes: list[str]) -> list[np.ndarray]:
    """One array for each slot, of its dtype and with a shape that it takes."""
    fitted = []
    for position, (array, slot) in enumerate(zip(in_slot_order(arrays, slots, notes), slots, strict=True)):
        label = f"input {slot.name or position}"
        if not slot.takes(array.shape):
            raise ToolError(f"{label} must have the shape {slot.shape_text}, not {list(array.shape)}")
        fitted.append(converted(array, slot.dtype, label, notes))
    return fitted


def in_slot_order(arrays: Arrays, slots: Sequence[Slot], notes: list[str]) -> list[np.ndarray]:
    """One array for each slot. An image or a sound is read as its slot says."""
    results = []
    for position, (array, slot) in enumerate(zip(_matched(arrays, slots, notes), slots, strict=True)):
        if isinstance(array, Media):
            array, assumed = array.read(slot.dtype, slot.sizes, f"input {slot.name or position}")
            _note_once(notes, *assumed)
        results.append(array)
    return results


def _note_once(notes: list[str], *new: str) -> None:
    notes += [note for note in new if note not in notes]


def _matched(arrays: Arrays, slots: Sequence[Slot], notes: list[str]) -> list[np.ndarray | Media]:
    """Named arrays go to the inputs of those names, and the others fill the rest in order, as in a Python call."""
    names = [slot.name.lower() for slot in slots]  # torch.export puts the names of arguments in lower case.
    listed = f" ({', '.join(names)})" if any(names) else ""
    spare = [name for name, _ in arrays if name.lower() not in names]
    if spare and all(spare) and all(names) and {name.lower() for name, _ in arrays} >= set(names):
        _note_once(notes, f"Left out {', '.join(spare)}, which the model does not take.")
        arrays = [(name, array) for name, array in arrays if name not in spare]
    if len(arrays) != len(slots):
        raise ToolError(f"the model takes {len(slots)} input array(s){listed}, and got {len(arrays)}")
    named = {name.lower(): array for name, array in arrays if name}
    unknown = [name for name in named if name not in names]
    if len(unknown) == len(named):
        if named and len(slots) > 1:
            cause = f"the inputs{listed} have other names" if listed else "the file does not name its inputs"
            notes.append(f"The arrays are taken in the order they were saved ({', '.join(named)}): {cause}.")
        return [array for _, array in arrays]
    if unknown:
        raise ToolError(f"the model has no input named {unknown[0]}; it takes{listed}")
    if len(named) < sum(bool(name) for name, _ in arrays):
        raise ToolError(f"two arrays have the same name; the model takes{listed}")
    positional = (array for name, array in arrays if not name)
    return [named[name] if name in named else next(positional) for name in names]


def converted(array: np.ndarray, dtype: np.dtype, label: str, notes: list[str]) -> np.ndarray:
    """Floats may be rounded. Any other conversion must keep every value."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise ToolError(f"{label} must be {dtype}, not {array.dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if is_float(array.dtype) and is_float(dtype):
        is_faithful = np.array_equal(np.isfinite(result), np.isfinite(array))
    else:
        is_faithful = np.array_equal(result, array)
    if not is_faithful:
        raise ToolError(f"{label} must be {dtype}, which can't hold the {array.dtype} values that it was given")
    _note_once(notes, f"Converted {label} from {array.dtype} to {dtype}.")
    return result
