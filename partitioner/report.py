"""What was refused, and why."""

from __future__ import annotations

import dataclasses

from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.reading.calls import location_of, module_of, name_of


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

    @staticmethod
    def of(node: fx.Node, error: Unsupported) -> Refusal:
        path, line, code = location_of(node)
        source = f"{path}:{line}" if path else ""
        return Refusal(node.name, name_of(node), error.reason, error.advice, source, code, module_of(node))

    def __str__(self) -> str:
        return f"{self.op} at {self.source or self.node}: {self.reason}"
