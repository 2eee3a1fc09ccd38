"""Writes results so that a failure never damages an existing file."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xnnlower.support.errors import ToolError
from xnnlower.support.termination import unwinding_on_termination

FilePath = str | os.PathLike[str]


def check_writable(path: FilePath, sources: list[object]) -> None:
    """Fail before the work starts, not after it. The files among `sources` are read, so they must not be replaced."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ToolError(f"can't write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    if target.exists() and not os.access(target, os.W_OK):
        raise ToolError(f"can't write {path}: it is read-only")
    if _is_among(target, sources):
        raise ToolError(f"can't write {path}: it is also an input of this command")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ToolError(f"can't write in the folder {target.parent}: {error.strerror}") from error


def _is_among(target: Path, sources: object) -> bool:
    if isinstance(sources, list | tuple):
        return any(_is_among(target, source) for source in sources)
    return isinstance(sources, str | os.PathLike) and Path(sources).resolve() == target


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    draft = target.with_name(f".xnnlower-{uuid.uuid4().hex}")
    with unwinding_on_termination():
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            raise ToolError(f"can't write {path}: {error.strerror}") from error
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def draft_folder(parent: FilePath) -> Iterator[Path]:
    """For results that are moved into `parent` once they are whole."""
    with unwinding_on_termination(), tempfile.TemporaryDirectory(".draft", ".xnnlower-", parent) as folder:
        yield Path(folder)
