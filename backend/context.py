"""All that a pass may know besides the graph, and how that gets from the partitioner to the backend."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from executorch.exir.backend.compile_spec_schema import CompileSpec

from xnnlower.backend.target import Target
from xnnlower.serialization.program import CONTEXT_SPEC

PLACEMENT = "xnnlower"  # The key of a Placement in a claimed node's meta.


@dataclasses.dataclass(frozen=True)
class Options:
    enable_bf16: bool = False
    optimize: bool = True
    source_map: bool = True
    precision: str = "fp32"
    tuned_threads: int | None = None  # None: no tuning.
    threads: int | None = None  # None: not known.
    max_memory: float | None = None  # In bytes.


@dataclasses.dataclass(frozen=True)
class Context:
    target: Target = dataclasses.field(default_factory=Target)
    options: Options = dataclasses.field(default_factory=Options)

    def compile_specs(self) -> list[CompileSpec]:
        """ExecuTorch hands these to the backend, and also writes them into the file."""
        fields = {"version": 1, **dataclasses.asdict(self)}
        return [CompileSpec(CONTEXT_SPEC, json.dumps(fields, separators=(",", ":")).encode())]

    @staticmethod
    def of(compile_specs: Sequence[CompileSpec]) -> Context:
        (fields,) = (json.loads(spec.value) for spec in compile_specs if spec.key == CONTEXT_SPEC)
        return Context(Target(**fields["target"]), Options(**fields["options"]))


@runtime_checkable
class Stopwatch(Protocol):
    """Times delegates somewhere other than on this CPU."""

    @property
    def machine(self) -> str:
        """Names a section of the tuning cache."""

    def times(self, delegates: Mapping[str, Any], inputs: list[Any], threads: int) -> dict[str, float]:
        """The milliseconds of each `Encoded` delegate. All take these arrays and give one result."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """What the backend needs to know, and the file should not hold."""

    position: int  # In the partitioner's trial. ExecuTorch reorders nodes as it cuts partitions out.
    tuning_cache: Path
    progress: Callable[[str], None]
    stopwatch: Stopwatch | None

    def __deepcopy__(self, memo: object) -> Placement:
        return self  # ExecuTorch copies graphs, and the caller's function may not bear that.
