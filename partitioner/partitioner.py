"""The partitioners that users pass to ExecuTorch."""

import math
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import platformdirs
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch._ops import OpOverload
from torch.export import ExportedProgram

from xnnlower.backend import preprocess  # noqa: F401  (ExecuTorch finds a backend among those that are defined)
from xnnlower.backend.context import PLACEMENT, Context, Options, Placement, Stopwatch
from xnnlower.backend.insides import BACKEND_ID, partitioning
from xnnlower.backend.target import Target
from xnnlower.partitioner.counted import restore_zeros, warn_of_unbounded_counts, with_zeros
from xnnlower.partitioner.planning import Policy, plan, unknown_modules
from xnnlower.partitioner.preserving import operators_to_preserve
from xnnlower.partitioner.report import FallbackWarning, Refusal
from xnnlower.partitioner.respelling.steps import respelled
from xnnlower.partitioner.selection import ConfigPrecisionType, Selection
from xnnlower.runtime.library import xnnpack


class XnnpackPartitioner(Partitioner):
    """Delegates to XNNPACK all that can be composed from its nodes. docs/api.md describes the options.

    After lowering, `report` lists the nodes that stayed outside, for every method of the program.
    """

    def __init__(
        self,
        configs: Iterable[Any] | None = None,
        config_precisions: Any = None,
        per_op_mode: bool = False,
        verbose: bool = False,
        *,
        target: str = "any",
        runtime: str | None = None,
        precision: str = "fp32",
        keep_float32: Iterable[str] = (),
        force_non_static_weights_for_f32_linear: bool = False,
        enable_bf16: bool = False,
        tune: bool | Stopwatch = False,
        threads: int | None = None,
        max_memory: float | None = None,
        tuning_cache: str | Path | None = None,
        optimize: bool = True,
        source_map: bool = True,
        progress: Callable[[str], None] | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if unknown:
            warnings.warn(f"XnnpackPartitioner has no option {', '.join(sorted(unknown))}", stacklevel=2)
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer, not {threads!r}")
        if max_memory is not None and not (isinstance(max_memory, int | float) and 0 < max_memory < math.inf):
            raise ValueError(f"max_memory must be a positive number of megabytes, not {max_memory!r}")
        if precision not in ("fp32", "fp16"):
            raise ValueError(f"precision must be fp32 or fp16, not {precision!r}")
        kept = (keep_float32,) if isinstance(keep_float32, str) else tuple(keep_float32)
        if tune:
            xnnpack()  # Where the library cannot be loaded, say so before the work starts.
        self._cache = Path(tuning_cache or platformdirs.user_cache_path("xnnlower") / "tuning.json").expanduser()
        tuned, limit = (threads or 1) if tune else None, max_memory and max_memory * 1e6
        options = Options(bool(enable_bf16), bool(optimize), bool(source_map), precision, tuned, threads, limit)
        selection = Selection.of(configs, config_precisions)
        context = Context(Target.of(target, runtime), options)
        self._policy = Policy(context, selection, per_op_mode, force_non_static_weights_for_f32_linear, kept)
        self._verbose, self._progress = verbose, progress or _silently
        self._stopwatch = tune if isinstance(tune, Stopwatch) else None
        self._previous: weakref.ref[Any] | None = None
        self.report: list[Refusal] = []

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = respelled(exported_program, self._policy)
        warn_of_unbounded_counts(program)  # Here too, since ExecuTorch's checks may fail on it first.
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[OpOverload], None]:
        with with_zeros(ep):
            return operators_to_preserve(ep, self._policy), None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if unknown := unknown_modules(exported_program, self._policy.float32_modules):
            warnings.warn(f"keep_float32 names no module of this method: {', '.join(unknown)}", stacklevel=2)
        warn_of_unbounded_counts(exported_program)
        restore_zeros(exported_program)
        decided = plan(exported_program, self._policy)
        tags = {}
        for number, delegate in enumerate(decided.delegates):
            tag = f"xnnlower{number}"
            tags[tag] = DelegationSpec(BACKEND_ID, self._policy.context.compile_specs())
            for position, node in enumerate(delegate):
                node.meta["delegation_tag"] = tag
                node.meta[PLACEMENT] = Placement(position, self._cache, self._progress, self._stopwatch)
        refusals = [Refusal.of(node, error) for node, error in decided.refusals.items()]
        self._record(refusals)
        for refusal in refusals:
            if refusal.fails_on:
                warnings.warn(refusal.warning, FallbackWarning, stacklevel=2)
        if not tags:
            first = f" The first of {len(refusals)} refusals is {refusals[0]}." if refusals else ""
            warnings.warn(f"xnnlower delegated nothing.{first}", stacklevel=2)
        return PartitionResult(exported_program, tags)

    def _record(self, refusals: list[Refusal]) -> None:
        # `report` grows over the methods of one program, and starts afresh for the next.
        call = partitioning()
        is_same_program = call is not None and self._previous is not None and self._previous() is call
        self.report = (self.report if is_same_program else []) + refusals
        self._previous = call and weakref.ref(call)
        for refusal in refusals if self._verbose else ():
            print(f"xnnlower: {refusal}", file=sys.stderr)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_previous": None, "_spec": {}}


class XnnpackDynamicallyQuantizedPartitioner(XnnpackPartitioner):
    """Delegates only dynamically quantized linears and convolutions."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**_pinned(options, ConfigPrecisionType.DYNAMIC_QUANT))


class XnnpackFloatingPointPartitioner(XnnpackPartitioner):
    """Delegates only float operators."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**_pinned(options, ConfigPrecisionType.FP32))


class XnnpackQuantizedPartitioner(XnnpackPartitioner):
    """Delegates only statically quantized operators."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**_pinned(options, ConfigPrecisionType.STATIC_QUANT))


def _silently(step: str) -> None:
    """A library call prints nothing."""


def _pinned(options: dict[str, Any], precision: ConfigPrecisionType) -> dict[str, Any]:
    if "config_precisions" in options:
        raise ValueError(f"config_precisions is always {precision.name} for this partitioner; use XnnpackPartitioner")
    return {**options, "config_precisions": precision}
