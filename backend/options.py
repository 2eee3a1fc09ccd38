"""The choices that travel from the partitioner to the backend, as a compile spec."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable

from executorch.exir.backend.compile_spec_schema import CompileSpec

_KEY = "xnnlower"


@dataclasses.dataclass(frozen=True)
class Options:
    enable_bf16: bool = False
    optimize: bool = True
    source_map: bool = True
    tune_threads: int | None = None  # None: do not tune.

    def to_specs(self) -> list[CompileSpec]:
        return [CompileSpec(_KEY, json.dumps(dataclasses.asdict(self)).encode())]

    @staticmethod
    def from_specs(specs: Iterable[CompileSpec]) -> Options:
        return next((Options(**json.loads(spec.value)) for spec in specs if spec.key == _KEY), Options())
