"""The function behind each command. docs/cli.md describes them.

Names are imported on first use, so that `inspect`, `predict`, `profile` and `run` start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from xnnlower.support.errors import CheckFailed, ToolError

if TYPE_CHECKING:
    from xnnlower.tools.benchmarking import bench
    from xnnlower.tools.explaining import explain
    from xnnlower.tools.generating import generate
    from xnnlower.tools.inspecting import inspect
    from xnnlower.tools.llm_export import llm
    from xnnlower.tools.lowering import lower
    from xnnlower.tools.predicting import predict
    from xnnlower.tools.profiling import profile
    from xnnlower.tools.running import run
    from xnnlower.tools.task_export import export
    from xnnlower.tools.verifying import verify

__all__ = [
    "CheckFailed",
    "ToolError",
    "bench",
    "explain",
    "export",
    "generate",
    "inspect",
    "llm",
    "lower",
    "predict",
    "profile",
    "run",
    "verify",
]
_HOMES = {
    "bench": "benchmarking",
    "explain": "explaining",
    "export": "task_export",
    "generate": "generating",
    "inspect": "inspecting",
    "llm": "llm_export",
    "lower": "lowering",
    "predict": "predicting",
    "profile": "profiling",
    "run": "running",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnlower.tools' has no attribute {name!r}")
    return getattr(importlib.import_module(f"xnnlower.tools.{_HOMES[name]}"), name)
