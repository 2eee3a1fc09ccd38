"""What the user asks of quantization, and the precisions that the fixed schemes give."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from torch import fx

from xnnlower.backend.reading.calls import operator_of
from xnnlower.quantization.graph.parts import Kind, Part, result_of
from xnnlower.quantization.measuring.accuracy import Bar, Metric
from xnnlower.quantization.measuring.grids import origin_of
from xnnlower.quantization.plans import REFINEMENTS, Plan, checked_refinements
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

SCHEMES = ("auto", "static", "dynamic", "int4")
_DEFAULT_SQNR = 20.0


class QuantizationOptions(TypedDict, total=False):
    """The tools' keyword arguments beside `quantize` and `calibration`. docs/quantization.md describes them."""

    min_sqnr: float | None
    prefer: str | None
    metric: Metric | None
    min_metric: float | None
    refine: str | Sequence[str]
    embeddings: str | None
    plan: FilePath | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Request:
    scheme: str | None  # None for a plan, and for lookup tables alone.
    refine: list[str]
    embeddings: str | None
    plan: Plan | None
    bar: Bar | None  # For the scheme "auto".
    prefer: str

    @property
    def holds_out(self) -> bool:
        return self.plan.holds_out if self.plan else self.scheme == "auto"


def request_of(
    scheme: str | None,
    *,
    min_sqnr: float | None = None,
    prefer: str | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    refine: str | Sequence[str] = (),
    embeddings: str | None = None,
    plan: FilePath | Mapping[str, Any] | None = None,
) -> Request | None:
    """None if nothing is to be quantized."""
    choices = {"quantize": (scheme, SCHEMES), "prefer": (prefer, ("speed", "size"))}
    for name, (value, known) in {**choices, "embeddings": (embeddings, ("float32", "int8", "int4"))}.items():
        if value not in (None, *known):
            raise ToolError(f"{name} must be one of {', '.join(known)}, not {value!r}")
    if plan is not None and (scheme or refine or embeddings):
        raise ToolError("a plan says how to quantize, so leave out --quantize, --refine and --embeddings")
    if scheme != "auto" and any(value is not None for value in (min_sqnr, prefer, metric, min_metric)):
        raise ToolError("--min-sqnr, --prefer and a metric need --quantize auto")
    if (metric is None) != (min_metric is None):
        raise ToolError("metric and min_metric go together: the function, and the least score that it must give")
    if not all(value is None or math.isfinite(value) for value in (min_sqnr, min_metric)):
        raise ToolError("the accuracy to keep must be a finite number")
    if refine and scheme is None:
        raise ToolError("--refine needs --quantize")
    if plan is not None:
        read = Plan.read(plan)
        return Request(None, checked_refinements(read.refine), None, read, None, "speed")
    if scheme is None and embeddings in (None, "float32"):
        return None
    bar = None
    if scheme == "auto":
        bar = Bar(_DEFAULT_SQNR if min_sqnr is None and not metric else min_sqnr, metric, min_metric or 0.0)
        refine = refine or REFINEMENTS
    return Request(scheme, checked_refinements(refine), embeddings, None, bar, prefer or "speed")


def fixed_precisions(parts: Sequence[Part], scheme: str | None, embeddings: str | None) -> dict[Part, str]:
    """What is asked of each part, which it may refuse. Static int8 rounds what XNNPACKQuantizer would."""
    asked, rounded = {}, set[fx.Node]()
    for part in parts:
        node = part.nodes[0]
        if part.kind is Kind.TABLE:
            asked[part] = embeddings or "float32"
        elif part.is_layer:
            asked[part] = "int4-groups" if scheme == "int4" else scheme or "float32"
        else:
            follows = operator_of(node) != "mean" or origin_of(node.all_input_nodes[0], rounded) in rounded
            asked[part] = "static" if scheme == "static" and follows and not part.obstacle else "float32"
        if asked[part] == "static" and not part.obstacle:
            rounded.update(map(result_of, part.nodes))
    return asked
