"""An XNNPACK partitioner and serializer for ExecuTorch.

Names are imported on first use, so that the runtime and the file reader start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xnnlower.backend.errors import InternalErrorWarning
    from xnnlower.partitioner.partitioner import (
        XnnpackDynamicallyQuantizedPartitioner,
        XnnpackFloatingPointPartitioner,
        XnnpackPartitioner,
        XnnpackQuantizedPartitioner,
    )
    from xnnlower.partitioner.report import Refusal
    from xnnlower.partitioner.selection import ConfigPrecisionType

__all__ = [
    "ConfigPrecisionType",
    "InternalErrorWarning",
    "Refusal",
    "XnnpackDynamicallyQuantizedPartitioner",
    "XnnpackFloatingPointPartitioner",
    "XnnpackPartitioner",
    "XnnpackQuantizedPartitioner",
]
_HOMES = {
    "ConfigPrecisionType": "partitioner.selection",
    "InternalErrorWarning": "backend.errors",
    "Refusal": "partitioner.report",
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return importlib.import_module("xnnlower.runtime")
    if name not in __all__:
        raise AttributeError(f"module 'xnnlower' has no attribute {name!r}")
    from xnnlower.versions import require_supported_executorch

    require_supported_executorch()
    return getattr(importlib.import_module(f"xnnlower.{_HOMES.get(name, 'partitioner.partitioner')}"), name)
