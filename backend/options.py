"""The choices that travel from the partitioner to the backend."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

# The key of a Placement in a claimed node's meta. A compile spec would be written into the user's file.
PLACEMENT = "xnnlower"


@dataclasses.dataclass(frozen=True)
class Tuning:
    threads: int
    cache: Path


@dataclasses.dataclass(frozen=True)
class Options:
    enable_bf16: bool = False
    optimize: bool = True
    source_map: bool = True
    tuning: Tuning | None = None


class Placement(NamedTuple):
    position: int  # In the partitioner's trial. ExecuTorch reorders nodes as it cuts partitions out.
    options: Options
