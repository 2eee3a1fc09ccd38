"""What all the tools' results have in common."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

# Is told each step as it starts.
Progress = Callable[[str], None]


def no_progress(step: str) -> None:
    """The default: a library call prints nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    notes: list[str]  # What was assumed or converted on the way.
    warnings: list[str] = dataclasses.field(default_factory=list)  # Why the result may be of no use.

    def to_json(self) -> str:
        """Every field but the contents of arrays. JSON has no infinity, so an unbounded error is null."""
        fields = dataclasses.asdict(self, dict_factory=_for_json)
        return json.dumps(
            {field.name: fields[field.name] for field in dataclasses.fields(self) if field.repr}, indent=2
        )


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = ((name, value) for name, value in fields if not getattr(value, "ndim", 0))
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in plain}
