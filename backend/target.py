"""What a file is made for: a kind of CPU, and the oldest ExecuTorch that must load it.

The CPU decides speed only, since every file is right on every CPU.
"""

from __future__ import annotations

import dataclasses
import functools
import platform
import re

import cpuinfo
from packaging.version import Version

from xnnlower.backend.cpus import CPUS, Cpu, Feature
from xnnlower.serialization.requirements import INT64_RESULTS

DEFAULT_RUNTIME = "1.4.1"
TARGET_NAMES = (*CPUS, "host")


@dataclasses.dataclass(frozen=True)
class Target:
    cpu: str = "any"  # Never "host", which means nothing once the file has left this machine.
    runtime: str | None = None  # None: not named, which counts as DEFAULT_RUNTIME.

    @staticmethod
    def of(name: str, runtime: str | None = None) -> Target:
        if name not in TARGET_NAMES:
            raise ValueError(f"target must be one of {', '.join(TARGET_NAMES)}, not {name!r}")
        is_version = isinstance(runtime, str) and re.fullmatch(r"[1-9]\d*(\.\d+){1,2}", runtime)
        if runtime is not None and not is_version:
            raise ValueError(f'runtime must be an ExecuTorch version from 1.0, as a string like "1.1", not {runtime!r}')
        return Target(_host() if name == "host" else name, runtime)

    def has_runtime(self, version: str) -> bool:
        """Whether the file may use what came with this version."""
        return Version(version) <= Version(self.runtime or DEFAULT_RUNTIME)

    @property
    def computes_in_half(self) -> bool:
        """Not if an older runtime than 1.5 is named, which can't load float16 nodes on every CPU of this kind."""
        return self.runtime is None or self.has_runtime("1.5") or self.has(Feature.FLOAT16)

    @property
    def gives_int64(self) -> bool:
        """A file that names no runtime may meet any, and the oldest crash on such a result."""
        return self.runtime is not None and self.has_runtime(INT64_RESULTS)

    @property
    def row(self) -> Cpu:
        return CPUS[self.cpu]

    def has(self, feature: Feature) -> bool:
        return feature in self.row.features


@functools.cache
def _host() -> str:
    # macOS and Windows list no flags on Arm. Their CPUs all have dot products and float16.
    oldest = {"aarch64": "armv8", "arm64": "armv8.2"}.get(platform.machine().lower())
    flags = cpuinfo.get_cpu_info().get("flags", ())
    return next((name for name, cpu in reversed(CPUS.items()) if cpu.flag in flags), oldest or "any")
