"""How a model is to be lowered, whichever command asks for it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from xnnlower.quantization.schemes import QuantizationOptions, Request, request_of
from xnnlower.support.errors import ToolError


@dataclasses.dataclass(frozen=True)
class Options:
    method: str | None = None
    state: str = "shared"
    target: str = "any"
    runtime: str | None = None
    precision: str = "fp32"
    keep_float32: Sequence[str] = ()
    quantize: str | None = None
    calibration: Any = None
    quantization: QuantizationOptions = dataclasses.field(default_factory=QuantizationOptions)
    data_tag: str | None = None  # Names the .ptd file for the weights.
    tune: Any = False
    threads: int = 1

    def __post_init__(self) -> None:
        if self.calibration is not None and self.request is None and self.precision != "fp16":
            raise ToolError("calibration data is used only by --quantize, --plan and --precision fp16")
        if self.quantize == "auto" and self.precision == "fp16":
            raise ToolError("--quantize auto chooses the float16 layers itself; leave out --precision")
        if self.keep_float32 and self.precision != "fp16":
            raise ToolError("--keep-float32 needs --precision fp16")
        if self.state not in ("shared", "passed"):
            raise ToolError(f"state must be shared or passed, not {self.state!r}")

    @functools.cached_property
    def request(self) -> Request | None:
        return request_of(self.quantize, **self.quantization)

    def for_partitioner(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("target", "runtime", "precision", "keep_float32", "tune", "threads")
        }
