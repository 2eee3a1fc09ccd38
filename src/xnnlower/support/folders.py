"""Finds the inputs in a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from xnnlower.support.errors import ToolError
from xnnlower.support.media import Media

_NAMES_IN_AN_ERROR = 5


def inputs_in(folder: Path) -> tuple[list[Path], list[str]]:
    """Its arrays, images and sounds in the order of their names, and a note that names whatever else it holds."""
    return files_in(folder, _is_input, ".npy, .npz, image or WAV file", "array, image or WAV file")


def files_in(
    folder: Path, is_wanted: Callable[[Path], bool], kind: str, kind_in_note: str = ""
) -> tuple[list[Path], list[str]]:
    """Those of one kind in the order of their names, and a note that names whatever else it holds."""
    inputs, skipped = [], []
    for path in _entries(folder, {folder.resolve()}):
        # Reading a pipe would wait for ever.
        if os.path.isfile(path) and os.access(path, os.R_OK) and is_wanted(path):
            inputs.append(path)
        else:
            skipped.append(str(path.relative_to(folder)))
    if not inputs:
        names = ", ".join(skipped[:_NAMES_IN_AN_ERROR]) + " and more" * (len(skipped) > _NAMES_IN_AN_ERROR)
        raise ToolError(f"the folder {folder} holds no {kind}" + (names and f", only {names}"))
    note = f"Skipped in {folder}, as no {kind_in_note or kind} that can be read: {', '.join(skipped)}."
    return inputs, [note] if skipped else []


def _entries(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All that is not hidden, through links. No folder is entered twice, nor through a link that leads back up."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ToolError(f"can't read the folder {folder}: {error.strerror}") from error
    for path in paths:
        if not os.path.isdir(path) or (real := path.resolve()) in folder.resolve().parents:
            yield path
        elif real not in seen:
            seen.add(real)
            yield from _entries(path, seen)


def _is_input(path: Path) -> bool:
    # An array goes by its suffix, since many other files are archives too.
    return path.suffix.lower() in (".npy", ".npz") or Media.of(path) is not None
