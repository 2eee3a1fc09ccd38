"""Ranks a layer's candidates for a CPU with no timing, by what each makes XNNPACK's kernels do."""

import itertools
from collections.abc import Callable, Iterable

from xnnlower.backend.cpus import CPUS, Cpu, Kernels
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.layers import OUTPUT_TILE
from xnnlower.backend.passes.choose.choosing import Timings
from xnnlower.backend.passes.choose.work import cost_of
from xnnlower.serialization.graph import WEIGHTED, Datatype

_LIKELY_THREADS = 4  # Apps run on all their big cores.


def kernels_for(result: Node, cpu: Cpu) -> tuple[Kernels, ...]:
    """By the type that the first layer before the result reads."""
    return cpu.kernels.get(_arithmetic(next(node for node in in_order([result]) if node.op in WEIGHTED)), ())


def _arithmetic(node: Node) -> Datatype:
    return Datatype.QINT8 if node.source.type.quantization else node.source.type.datatype


class CostModel:
    is_cached = False

    def __init__(self, cpu: Cpu, threads: int | None) -> None:
        self._cpu, self.thrift = cpu, cpu.thrift
        weight = cpu.thrift.weight_of_threads
        self._weights = {threads: 1.0} if threads else {1: 1 - weight, _LIKELY_THREADS: weight}

    @property
    def tile(self) -> int:
        """The outputs that a float32 product computes side by side."""
        return max((each.tiles.columns for each in self._cpu.kernels.get(Datatype.FP32, ())), default=OUTPUT_TILE)

    def timings(self, kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        """With several kinds of kernel, each candidate's worst share of the direct node's cost counts."""
        results = build()
        if not (priced := kernels_for(results["direct"], self._cpu)):
            return {"direct": 1.0}
        candidates = {name: in_order([result]) for name, result in results.items()}

        def share(name: str, kernels: Kernels) -> float:
            own, direct = candidates[name], candidates["direct"]
            return sum(w * cost_of(own, kernels, n) / cost_of(direct, kernels, n) for n, w in self._weights.items())

        other, direct = self._cpu.never_slower_on, cost_of(candidates["direct"], priced[0])
        names = [name for name in candidates if not other or share(name, other) <= 1]
        return {name: max(share(name, kernels) for kernels in priced) * direct for name in names}

    def price(self, nodes: Iterable[Node]) -> float:
        """Of any nodes, in one thread's time. Each is priced with the kernels of the type that it reads."""
        by_type = self._cpu.kernels or CPUS["armv8.6"].kernels  # A matrix unit has no prices of its own.
        computed = [node for node in nodes if node.inputs]
        kernels = [by_type.get(_arithmetic(node), by_type[Datatype.FP32])[0] for node in computed]
        pairs = itertools.product(zip(computed, kernels, strict=True), self._weights.items())
        return sum(weight * count * cost_of([node], own, count) for (node, own), (count, weight) in pairs)
