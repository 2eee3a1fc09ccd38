"""A .pte with the .ptd files that hold its weights."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from xnnlower.support.files import FilePath


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Each part is bytes if it was just lowered, and a path if its origin is unknown."""

    pte: FilePath | bytes
    data: Mapping[str, FilePath | bytes] = dataclasses.field(default_factory=dict)  # By file name.

    @staticmethod
    def of(file: "Runnable", data: list[FilePath] | None = None) -> "Bundle":
        return file if isinstance(file, Bundle) else Bundle(file, {os.fspath(path): path for path in data or ()})

    def paths(self, folder: Path) -> tuple[str, str | None]:
        """Of the program and of one file with all the data, which is as many as ExecuTorch's Python bindings take."""
        data = list(self.data.values())
        if len(data) > 1:
            from xnnlower.stock.emitted import merged_data  # Imports the exporter.

            data = [merged_data(part if isinstance(part, bytes) else Path(part).read_bytes() for part in data)]
        return _path(self.pte, folder / "model.pte"), _path(data[0], folder / "model.ptd") if data else None


Runnable = Bundle | FilePath | bytes


def _path(part: FilePath | bytes, spare: Path) -> str:
    if isinstance(part, bytes):
        spare.write_bytes(part)
        part = spare
    return os.path.abspath(part)
