"""The file that remembers measurements, so that a second export measures nothing."""

import functools
import json
import math
import platform
import tempfile
import warnings
from pathlib import Path

import cpuinfo

from xnnlower.backend.passes.choose.choosing import Timings
from xnnlower.runtime.library import build_id

VERSION = 1


@functools.cache
def machine() -> str:
    return f"{cpuinfo.get_cpu_info().get('brand_raw')}, {platform.machine()}, XNNPACK {build_id()}"


class Cache:
    def __init__(self, path: Path, threads: int, machine_name: str | None = None) -> None:
        self._path = path
        self._section = f"{machine_name or machine()}, {threads} threads"
        self._writable = True
        self._known = self._read(report=True).get(self._section, {})

    def get(self, layer: str) -> Timings | None:
        return self._known.get(layer)

    def put(self, layer: str, timings: Timings) -> None:
        self._known[layer] = timings
        if not self._writable:
            return
        # Another export may have written since this one began.
        sections = self._read(report=False)
        sections.setdefault(self._section, {})[layer] = timings
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, "draft")
                draft.write_text(json.dumps({"version": VERSION, "machines": sections}, indent=1, sort_keys=True))
                draft.replace(self._path)
        except OSError as error:
            self._writable = False
            warnings.warn(f"The tuning cache {self._path} cannot be written: {error}", stacklevel=2)

    def _read(self, report: bool) -> dict[str, dict[str, Timings]]:
        try:
            content = json.loads(self._path.read_bytes())
            if content["version"] > VERSION:
                self._writable = False
                warnings.warn(
                    f"The tuning cache {self._path} is from a newer xnnlower, and is left alone.", stacklevel=2
                )
                return {}
            sections: dict[str, dict[str, Timings]] = content["machines"]
            entries = [timings for layers in sections.values() for timings in layers.values()]
            if not all(
                "direct" in timings and all(0 < ms < math.inf for ms in timings.values()) for timings in entries
            ):
                raise ValueError("an entry has no valid timings")
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            if report:
                warnings.warn(f"The tuning cache {self._path} is damaged and will be rebuilt: {error!r}", stacklevel=2)
            return {}
        return sections
