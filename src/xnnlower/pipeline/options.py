"""How a model is to be lowered, whichever command asks for it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xnnlower.quantization.schemes import QuantizationOptions, Request, request_of
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError


class ModelOptions(QuantizationOptions, total=False):
    """The keyword arguments of every tool that takes a model. docs/cli.md describes them."""

    method: str | None
    state: str | None
    target: str
    runtime: str | None
    precision: str
    keep_float32: Sequence[str]
    quantize: str | None
    calibration: Any
    threads: int | None
    max_memory: float | None


@dataclasses.dataclass(frozen=True)
class Contract:
    """What a file owes the app that it was made for, beyond its methods' results."""

    constant_methods: Mapping[str, Any]
    exact_modules: Sequence[str]  # They stay in float32, whatever is asked for the rest.
    accept: Callable[[Bundle, StockProcess], None]  # The last check before the file is written. Raises CheckFailed.


@dataclasses.dataclass(frozen=True)
class Options:
    request: Request | None
    method: str | None = None
    state: str | None = None  # None counts as "shared".
    target: str = "any"
    runtime: str | None = None
    precision: str = "fp32"
    keep_float32: Sequence[str] = ()
    quantize: str | None = None
    calibration: Any = None
    data_tag: str | None = None  # Names the .ptd file for the weights.
    tune: Any = False
    threads: int | None = None
    max_memory: float | None = None  # In megabytes.
    contract: Contract | None = None

    @staticmethod
    def of(given: ModelOptions, **own: Any) -> "Options":
        """`own` are the fields that only some tools set."""
        if unknown := given.keys() - ModelOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        rest: dict[str, Any] = dict(given)
        quantization = {name: rest.pop(name) for name in QuantizationOptions.__optional_keys__ & rest.keys()}
        return Options(request_of(given.get("quantize"), **quantization), **rest, **own)

    def __post_init__(self) -> None:
        if self.calibration is not None and self.request is None and self.precision != "fp16":
            raise ToolError("calibration data is used only by --quantize, --plan and --precision fp16")
        if self.quantize == "auto" and self.precision == "fp16":
            raise ToolError("--quantize auto chooses the float16 layers itself; leave out --precision")
        if self.keep_float32 and self.precision != "fp16":
            raise ToolError("--keep-float32 needs --precision fp16")
        if self.state not in (None, "shared", "passed"):
            raise ToolError(f"state must be shared or passed, not {self.state!r}")

    def for_partitioner(self) -> dict[str, Any]:
        names = "target", "runtime", "precision", "keep_float32", "tune", "threads", "max_memory"
        return {name: getattr(self, name) for name in names}
