"""Ranks a layer's candidates for a CPU with no timing, by what each makes XNNPACK's kernels do."""

from collections.abc import Callable

from xnnlower.backend.cpus import Cpu, Kernels
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.passes.choose.choosing import Timings
from xnnlower.backend.passes.choose.work import cost_of
from xnnlower.serialization.graph import WEIGHTED, Datatype


def kernels_for(result: Node, cpu: Cpu) -> tuple[Kernels, ...]:
    """By the type that the first layer before the result reads."""
    type = next(node for node in in_order([result]) if node.op in WEIGHTED).source.type
    return cpu.kernels.get(Datatype.QINT8 if type.quantization else type.datatype, ())


class CostModel:
    is_cached = False

    def __init__(self, cpu: Cpu) -> None:
        self._cpu, self.thrift = cpu, cpu.thrift

    def timings(self, kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        """With several kinds of kernel, each candidate's worst share of the direct node's cost counts."""
        candidates = build()
        if not (priced := kernels_for(candidates["direct"], self._cpu)):
            return {"direct": 1.0}
        if other := self._cpu.never_slower_on:
            limit = cost_of(candidates["direct"], other)
            candidates = {name: result for name, result in candidates.items() if cost_of(result, other) <= limit}
        costs = [{name: cost_of(result, kernels) for name, result in candidates.items()} for kernels in priced]
        return {name: max(each[name] / each["direct"] for each in costs) * costs[0]["direct"] for name in candidates}
