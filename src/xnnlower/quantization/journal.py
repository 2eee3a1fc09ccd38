"""Keeps the results of long steps on disk, so that a run that was interrupted goes on where it stopped."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch

from xnnlower.support.files import replacing


class Journal:
    """With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None = None, inputs: object = None) -> None:
        """The repr of `inputs` has all that the results depend on. Those of other inputs are dropped."""
        self._folder = folder and folder / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
        if folder and self._folder and not self._folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            self._folder.mkdir(parents=True)

    def get(self, step: str) -> Any:
        if self._folder is None or not (self._folder / step).exists():
            return None
        return torch.load(self._folder / step, weights_only=True)

    def put(self, step: str, result: Any) -> None:
        """The result is made of tensors, numbers and plain containers."""
        if self._folder is not None:
            with replacing(self._folder / step) as file:
                torch.save(result, file)
