"""What was refused, and why."""

from __future__ import annotations

import dataclasses

from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.reading.calls import location_of, module_of, name_of
from xnnlower.partitioner.fallbacks import failure_of


class FallbackWarning(UserWarning):
    """The file will load, and fail as it runs."""


@dataclasses.dataclass(frozen=True)
class Refusal:
    """A node that stays outside the delegates."""

    node: str  # Its name in the Edge graph.
    op: str
    reason: str
    advice: str
    source: str  # "path:line", or empty if the program has no stack traces.
    code: str
    module: str
    fails_on: str = ""  # What makes the runtime's own kernel fail on it, if anything is known to.

    @staticmethod
    def of(node: fx.Node, error: Unsupported) -> Refusal:
        path, line, code = location_of(node)
        source = f"{path}:{line}" if path else ""
        return Refusal(
            node.name, name_of(node), error.reason, error.advice, source, code, module_of(node), failure_of(node)
        )

    def __str__(self) -> str:
        return f"{self.op} at {self.source or self.node}: {self.reason}"

    @property
    def warning(self) -> str:
        return f"{self}. It stays outside, where the runtime's kernel fails on {self.fails_on}. {self.advice}".strip()
