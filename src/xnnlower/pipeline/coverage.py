"""What is delegated, what is not, and whether the file will load."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.dialects.edge.op.api import to_variant
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.flop_counter import FlopCounterMode, flop_registry
from torchgen.model import SchemaKind

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import name_of, target_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.partitioner.report import Refusal
from xnnlower.pipeline.building import to_bundle, to_edge
from xnnlower.serialization.memory import Memory, memory_of
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import LLM_KERNELS, Requirements, requirements_of
from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.bundle import Bundle
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Report

# Nanoseconds on one core, to an order of magnitude. Most of ExecuTorch's own kernels take an element at a time.
_ELEMENT_OUTSIDE, _FLOP_OUTSIDE, _ELEMENT_INSIDE, _FLOP_INSIDE = 3.0, 0.5, 0.2, 0.02
# Products that torch counts as it takes them apart.
_COMPOSITES = ("aten.linear.", "aten.conv", "aten.matmul.", "aten.scaled_dot_product_attention.")
_SELECTIONS = ("aten.embedding", "aten.index", "aten.gather", "aten.slice", "aten.select")


@dataclasses.dataclass(frozen=True)
class RefusalGroup:
    """The nodes of one operator that stay outside for one reason."""

    op: str
    reason: str
    advice: str
    has_kernel: bool  # If not, loading the file fails with error 0x14.
    nodes: list[Refusal]
    time_share: float = 0.0  # A rough estimate, from the sizes of the tensors. `profile` measures it.


@dataclasses.dataclass(frozen=True)
class Explanation(Report):
    delegates: int
    operators: int
    delegated_operators: int
    flops: int  # Of products and convolutions, as torch counts them, at the example's sizes.
    delegated_flops: int
    refusals: list[RefusalGroup]  # Those with no kernel first, then those that cost most time.
    missing_kernels: list[str]
    requirements: Requirements | None = None  # None if no file could be made.
    memory: Memory | None = None

    @property
    def fully_delegated(self) -> bool:
        return not self.refusals and not self.missing_kernels


def lower_and_explain(
    programs: Mapping[str, ExportedProgram],
    partitioner: XnnpackPartitioner,
    notes: list[str],
    constant_methods: Mapping[str, Any] | None = None,
) -> tuple[Bundle | None, Explanation]:
    """There is no file if an operator lacks even the schema that a kernel would have."""
    edge = to_edge(programs, partitioner, constant_methods)
    modules = [edge.exported_program(name).graph_module for name in programs]
    delegates = [part for module in modules for part in module.modules() if isinstance(part, LoweredBackendModule)]
    inside = [_operators(all_nodes(delegate.original_module.graph_module)) for delegate in delegates]
    computed = []
    for delegate, nodes in zip(delegates, inside, strict=True):
        folded = Constants(delegate.original_module)
        computed += [node for node in nodes if node not in folded]
    delegated_flops = sum(map(_flops, computed))
    outside = [node for module in modules for node in _operators(all_nodes(module))]
    shares = _time_shares(outside, computed, delegated_flops)
    bundle, missing = _bundle_and_missing_kernels(edge, outside)
    file = read_pte(bundle.pte) if bundle else None
    return bundle, Explanation(
        delegates=len(delegates),
        operators=sum(map(len, inside)) + len(outside),
        delegated_operators=sum(map(len, inside)),
        flops=delegated_flops + sum(map(_flops, outside)),
        delegated_flops=delegated_flops,
        refusals=_grouped(partitioner.report, missing, shares),
        missing_kernels=missing,
        requirements=requirements_of(file) if file else None,
        memory=memory_of(file) if file else None,
        notes=notes,
        warnings=list(dict.fromkeys(each.warning for each in partitioner.report if each.fails_on)),
    )


def _time_shares(outside: list[fx.Node], inside: list[fx.Node], delegated_flops: int) -> dict[str, float]:
    """By the name of each node outside."""
    costs: dict[str, float] = collections.defaultdict(float)
    for node in outside:
        # A lookup or a slice reads only what it writes.
        touched = [node] if name_of(node).startswith(_SELECTIONS) else [node, *node.all_input_nodes]
        costs[node.name] += _ELEMENT_OUTSIDE * max(map(_elements, touched)) + _FLOP_OUTSIDE * _flops(node)
    total = sum(costs.values()) + _ELEMENT_INSIDE * sum(map(_elements, inside)) + _FLOP_INSIDE * delegated_flops
    return {name: cost / total for name, cost in costs.items() if cost}


def _elements(node: fx.Node) -> int:
    return sum(_without_data(tensor).numel() for tensor in tensors_of(node))


def _operators(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if target_of(node) is not None and tensors_of(node)]


def _flops(node: fx.Node) -> int:
    target = target_of(node)
    if not (target and (target.overloadpacket in flop_registry or name_of(node).startswith(_COMPOSITES))):
        return 0
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _without_data(value_of(source)))
    with FlopCounterMode(display=False) as counter:
        target(*args, **kwargs)
    return counter.get_total_flops()


def _without_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([_without_data(size) for size in value.shape], dtype=value.dtype, device="meta")
    return optimization_hint(value, fallback=1) if isinstance(value, torch.SymInt) else value


def _bundle_and_missing_kernels(edge: EdgeProgramManager, outside: list[fx.Node]) -> tuple[Bundle | None, list[str]]:
    without_schema = sorted(
        {target._schema.name for target in map(target_of, outside) if target and _lacks_out_variant(target)}
    )
    try:
        bundle = to_bundle(edge)
    except ToolError:
        # Only now do they count, since ExecuTorch replaces some such operators as it writes.
        if not without_schema:
            raise
        return None, without_schema
    operators = {name for method in read_pte(bundle.pte).methods.values() for name in method.operators}
    return bundle, sorted(name for name in operators - stock_runtime.kernel_names() if not name.startswith(LLM_KERNELS))


def _lacks_out_variant(target: torch._ops.OpOverload) -> bool:
    with contextlib.suppress(RuntimeError):
        return not to_variant(target, SchemaKind.out)
    return True


def _grouped(refusals: list[Refusal], missing_kernels: list[str], shares: dict[str, float]) -> list[RefusalGroup]:
    # A kernel is called aten::name.out, and the operator that it serves aten.name.overload.
    without_kernel = {kernel.partition(".")[0].replace("::", ".") for kernel in missing_kernels}
    members = collections.defaultdict(list)
    for refusal in refusals:
        members[refusal.op, refusal.reason, refusal.advice].append(refusal)
    groups = [
        RefusalGroup(
            op,
            reason,
            advice,
            op.rpartition(".")[0] not in without_kernel,
            nodes,
            sum(shares.get(name, 0) for name in {each.node for each in nodes}),
        )
        for (op, reason, advice), nodes in members.items()
    ]
    return sorted(groups, key=lambda group: (group.has_kernel, -group.time_share, -len(group.nodes)))
