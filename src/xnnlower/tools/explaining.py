"""`xnnlower explain`: what is delegated, what is not, and whether the file will load."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from executorch.exir import EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import fx

from xnnlower.backend.reading.calls import target_of, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.checking.building import Prepared, prepare, to_bytes, to_edge
from xnnlower.loading.models import ModelSource
from xnnlower.loading.programs import all_nodes
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.partitioner.report import Refusal
from xnnlower.serialization.pte import read_pte
from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools.flops import flops_of

_QUOTED_OPERATOR = re.compile(r"'(\w+::[\w.]+)'")


@dataclasses.dataclass(frozen=True)
class RefusalGroup:
    """The nodes of one operator that stay outside for one reason."""

    op: str
    reason: str
    advice: str
    has_kernel: bool  # If not, loading the file fails with error 0x14.
    nodes: list[Refusal]


@dataclasses.dataclass(frozen=True)
class Explanation(Report):
    delegates: int
    operators: int
    delegated_operators: int
    flops: int
    delegated_flops: int
    refusals: list[RefusalGroup]  # Those with no kernel first, then the largest groups.
    missing_kernels: list[str]

    @property
    def fully_delegated(self) -> bool:
        return not self.refusals and not self.missing_kernels


def explain(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    quantize: str | None = None,
    calibration: Any = None,
    progress: Progress = no_progress,
) -> Explanation:
    """Lower the model in memory, and report on every operator that stays outside the delegates."""
    prepared = prepare(model, inputs, quantize, calibration, progress)
    progress("Lowering")
    return lower_and_explain(prepared, XnnpackPartitioner())[1]


def lower_and_explain(prepared: Prepared, partitioner: XnnpackPartitioner) -> tuple[bytes | None, Explanation]:
    """There are no bytes if an operator lacks even the schema that a kernel would have."""
    edge = to_edge(prepared.program, partitioner)
    delegates = _delegates(edge)
    inside = [_operators(all_nodes(delegate.original_module.graph_module)) for delegate in delegates]
    delegated_flops = 0
    for delegate, nodes in zip(delegates, inside, strict=True):
        folded = Constants(delegate.original_module)
        delegated_flops += sum(flops_of(node) for node in nodes if node not in folded)
    outside = _operators(all_nodes(edge.exported_program().graph_module))
    outside_flops = sum(map(flops_of, outside))
    pte, missing = _bytes_and_missing_kernels(edge)
    return pte, Explanation(
        delegates=len(delegates),
        operators=sum(map(len, inside)) + len(outside),
        delegated_operators=sum(map(len, inside)),
        flops=delegated_flops + outside_flops,
        delegated_flops=delegated_flops,
        refusals=_grouped(partitioner.report, missing),
        missing_kernels=missing,
        notes=prepared.notes,
    )


def _delegates(edge: EdgeProgramManager) -> list[LoweredBackendModule]:
    modules = edge.exported_program().graph_module.modules()
    return [module for module in modules if isinstance(module, LoweredBackendModule)]


def _operators(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if target_of(node) is not None and tensors_of(node)]


def _bytes_and_missing_kernels(edge: EdgeProgramManager) -> tuple[bytes | None, list[str]]:
    try:
        pte = to_bytes(edge)
    except ToolError as error:
        if "Missing out variants" not in str(error):
            raise
        return None, sorted(_QUOTED_OPERATOR.findall(str(error)))
    return pte, sorted(set(read_pte(pte).methods["forward"].operators) - stock_runtime.kernel_names())


def _grouped(refusals: list[Refusal], missing_kernels: list[str]) -> list[RefusalGroup]:
    # A kernel is called aten::name.out, and the operator that it serves aten.name.overload.
    without_kernel = {kernel.partition(".")[0].replace("::", ".") for kernel in missing_kernels}
    members = collections.defaultdict(list)
    for refusal in refusals:
        members[refusal.op, refusal.reason, refusal.advice].append(refusal)
    groups = [
        RefusalGroup(op, reason, advice, op.rpartition(".")[0] not in without_kernel, nodes)
        for (op, reason, advice), nodes in members.items()
    ]
    return sorted(groups, key=lambda group: (group.has_kernel, -len(group.nodes)))
