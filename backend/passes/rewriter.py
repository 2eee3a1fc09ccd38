"""Applies local rules to a graph, inputs first, merging equal nodes and dropping dead ones on the way.

A rule builds new nodes and edits none, so it cannot disturb another reader of a value. It asks about readers only to
know whether a rewrite would repeat work.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.nodes import shrinks_to_nothing
from xnnlower.serialization.graph import Op

_MOST_SWEEPS = 50


class NotConverging(RuntimeError):
    def __init__(self, rules: Iterable[str]) -> None:
        super().__init__(f"these rules keep firing: {', '.join(sorted(set(rules)))}")


class Readers:
    """Who read each value when the sweep began. None stands for the delegate's caller."""

    def __init__(self) -> None:
        self._readers: dict[Node, list[Node | None]] = collections.defaultdict(list)

    @staticmethod
    def in_graph(outputs: Sequence[Node]) -> "Readers":
        readers = Readers()
        for node in in_order(outputs):
            for source in set(node.inputs):
                readers.add(source, [node])
        for node in outputs:
            readers.add(node, [None])
        return readers

    def __len__(self) -> int:
        return len(self._readers)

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
    breaks: Need = Need.NONE  # EXACT, for one, if it changes how the value is rounded.
    floats_only: bool = False  # It would skip the rounding and saturation of a quantized node.

    def tried_on(self, node: Node, readers: Readers) -> Node | None:
        if node.op not in self.ops or self.breaks & node.needs or (self.floats_only and node.type.quantization):
            return None
        return self.apply(node, readers)


def rule(*ops: Op | Virtual, **traits: Any) -> Callable[[Callable[[Node, Readers], Node | None]], Rule]:
    return lambda apply: Rule(ops, apply, **traits)


def rules_of(*modules: ModuleType) -> list[Rule]:
    """In the order in which they are defined, which is the order in which they are tried."""
    return [each for module in modules for each in vars(module).values() if isinstance(each, Rule)]


def rewrite(outputs: Sequence[Node], rules: Sequence[Rule]) -> list[Node]:
    """Sweep until no rule applies."""
    for _ in range(_MOST_SWEEPS):
        sweep = _Sweep(outputs, rules)
        outputs = sweep.run()
        if not sweep.fired:
            return outputs
    raise NotConverging(sweep.fired)


def sweep_once(outputs: Sequence[Node], rules: Sequence[Rule] = ()) -> list[Node]:
    return _Sweep(outputs, rules).run()


class _Sweep:
    def __init__(self, outputs: Sequence[Node], rules: Sequence[Rule]) -> None:
        self.fired: list[str] = []
        self._outputs = outputs
        self._rules: dict[Op | Virtual, list[Rule]] = collections.defaultdict(list)
        for each in rules:
            for op in each.ops:
                self._rules[op].append(each)
        self._before, self._readers = Readers.in_graph(outputs), Readers()
        # A rewrite can set off another in each node before it, and so on back to the inputs, but no further.
        self._longest_chain = 100 + 4 * len(self._before)
        self._settled: dict[Node, Node] = {}
        self._by_identity: dict[Hashable, Node] = {}

    def run(self) -> list[Node]:
        """Keeps its own stack, since a chain of rewrites can be longer than Python's."""
        stack = [self._settle(self._outputs)]
        while stack:
            if (replacement := next(stack[-1], None)) is None:
                stack.pop()
            elif len(stack) > self._longest_chain:
                raise NotConverging(self.fired[-10:])
            else:
                stack.append(self._settle([replacement]))
        return [self._settled[node] for node in self._outputs]

    def _settle(self, roots: Sequence[Node]) -> Iterator[Node]:
        """Finds each node's final form. Yields a rule's result to have it settled first."""
        for node in in_order(roots, self._settled):
            if node in self._settled:
                continue
            inputs = tuple(self._settled[source] for source in node.inputs)
            current = node if inputs == node.inputs else node.but(inputs=inputs)
            identity = current.identity()
            repeated = identity in self._by_identity
            if not repeated:
                if replacement := self._replacement(current):
                    yield replacement
                self._by_identity[identity] = self._settled[replacement] if replacement else current
            result = self._by_identity[identity]
            self._settled[node] = self._settled[result] = result
            self._readers.add(result, self._before.of(node) or [None] * repeated)

    def _replacement(self, node: Node) -> Node | None:
        for each in self._rules.get(node.op, ()):
            if (replacement := each.tried_on(node, self._readers)) is None:
                continue
            name, new_nodes = each.apply.__name__, in_order([replacement], self._settled)
            assert (replacement.shape, replacement.type) == (node.shape, node.type), name
            if shrinks_to_nothing(new_nodes, (x.shape for x in (node, *node.inputs))):
                continue
            self.fired.append(name)
            for fresh in new_nodes:
                if not fresh.origins:
                    fresh.origins, fresh.precision, fresh.needs = node.origins, node.precision, node.needs
            return replacement
        return None
