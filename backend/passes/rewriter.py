"""Applies local rules to a graph, inputs first, merging equal nodes and dropping dead ones on the way.

Nodes are never changed in place, so a rule cannot disturb another reader of a value. It asks about readers only to
know whether a rewrite would repeat work.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

from xnnlower.backend.ir.graph import Node, Virtual, in_order
from xnnlower.serialization.graph import Op

_MOST_SWEEPS = 12


class Readers:
    """Who read each value when the sweep began. None stands for the delegate's caller."""

    def __init__(self) -> None:
        self._readers: dict[Node, list[Node | None]] = collections.defaultdict(list)

    def add(self, node: Node, readers: Iterable[Node | None]) -> None:
        self._readers[node].extend(readers)

    def of(self, node: Node) -> Sequence[Node | None]:
        return self._readers.get(node, ())

    def single(self, node: Node) -> bool:
        return len(self.of(node)) <= 1

    def all(self, node: Node, condition: Callable[[Node], bool]) -> bool:
        return self.single(node) or all(reader is not None and condition(reader) for reader in self.of(node))


@dataclasses.dataclass(frozen=True)
class Rule:
    """`apply` returns a node that computes the same value, or None."""

    ops: tuple[Op | Virtual, ...]
    apply: Callable[[Node, Readers], Node | None]


def rule(*ops: Op | Virtual) -> Callable[[Callable[[Node, Readers], Node | None]], Rule]:
    return lambda apply: Rule(ops, apply)


def rewrite(outputs: Sequence[Node], rules: Sequence[Rule], sweeps: int = _MOST_SWEEPS) -> list[Node]:
    """Sweep until no rule applies."""
    for _ in range(sweeps):
        sweep = _Sweep(outputs, rules)
        outputs = [sweep.settle(node) for node in outputs]
        if not sweep.changed:
            break
    return list(outputs)


class _Sweep:
    def __init__(self, outputs: Sequence[Node], rules: Sequence[Rule]) -> None:
        self.changed = False
        self._rules: dict[Op | Virtual, list[Rule]] = collections.defaultdict(list)
        for each in rules:
            for op in each.ops:
                self._rules[op].append(each)
        self._before, self._readers = Readers(), Readers()
        for node in in_order(outputs):
            for source in set(node.inputs):
                self._before.add(source, [node])
        for node in outputs:
            self._before.add(node, [None])
        self._settled: dict[Node, Node] = {}
        self._by_identity: dict[Hashable, Node] = {}

    def settle(self, root: Node) -> Node:
        for node in in_order([root], self._settled):
            if node in self._settled:
                continue
            inputs = tuple(self._settled[source] for source in node.inputs)
            current = node if inputs == node.inputs else node.but(inputs=inputs)
            identity = current.identity()
            repeated = identity in self._by_identity
            if not repeated:
                self._by_identity[identity] = self._simplified(current)
            result = self._by_identity[identity]
            self._settled[node] = self._settled[result] = result
            self._readers.add(result, self._before.of(node) or [None] * repeated)
        return self._settled[root]

    def _simplified(self, node: Node) -> Node:
        for each in self._rules.get(node.op, ()):
            if (replacement := each.apply(node, self._readers)) is not None:
                assert (replacement.shape, replacement.type) == (node.shape, node.type), each.apply.__name__
                self.changed = True
                for fresh in in_order([replacement], self._settled):
                    if not fresh.origins:
                        fresh.origins, fresh.precision = node.origins, node.precision
                return self.settle(replacement)
        return node
