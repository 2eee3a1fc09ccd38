"""The XNNPACK graph while it is built and optimized. A node is also the one value that it produces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch

from xnnlower.backend.facts import Need, facts_of
from xnnlower.backend.ir.folding import FOLDS
from xnnlower.backend.ir.kinds import BFLOAT, FLOAT, HALF, MOVEMENT, Type, Virtual
from xnnlower.backend.ir.sizes import Shape, example, product
from xnnlower.backend.ir.weights import Weights
from xnnlower.serialization.graph import Bounds, Op


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A node is written to only to label it, with the fields from `precision` on."""

    op: Op | Virtual
    inputs: tuple[Node, ...]
    shape: Shape
    params: Any = None
    flags: int = 0
    bounds: Bounds | None = None
    type: Type = FLOAT
    # Visitors compute in float32. This is the type that the model asked for, if the node may run in it.
    precision: Type = FLOAT
    needs: Need = Need.NONE  # No rewrite that breaks one of these applies to it.
    lowering: str = ""  # The name of the candidate for a heavy layer that it belongs to.
    origins: tuple[torch.fx.Node, ...] = ()

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((node.depth for node in self.inputs), default=0)
        # Other nodes on constants are left to run in the delegate.
        foldable = self.op in FOLDS and self.type in (FLOAT, HALF, BFLOAT)
        self.is_constant: bool = foldable and all(node.is_constant for node in self.inputs)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type.datatype.name}{list(self.shape)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        """Elements, at the example's sizes."""
        return example(product(map(example, self.shape)))

    @property
    def source(self) -> Node:
        return self.inputs[0]

    @property
    def keeps_float32(self) -> bool:
        return any(facts_of(origin).keeps_float32 for origin in self.origins)

    def but(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def reading(self, source: Node, **changes: Any) -> Node:
        """This node with another first input."""
        return self.but(inputs=(source, *self.inputs[1:]), **changes)

    def identity(self) -> Hashable:
        """Equal for nodes that compute the same thing."""
        params = self.params.identity if self.op is Virtual.CONSTANT else self.params
        only_moves = self.is_constant or self.op in MOVEMENT or self.op in (Op.Convert, Virtual.INPUT)
        rounding = None if only_moves else (self.precision, self.needs)
        return self.op, self.inputs, self.shape, params, self.flags, self.bounds, self.type, rounding


def in_order(outputs: Iterable[Node], done: Container[Node] = ()) -> list[Node]:
    """Every node that the outputs need and that is not done, each after its inputs.

    The deepest input comes first, so short side branches are computed just before their use and live briefly.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in done:
            seen.add(node)
            stack.append((node, True))
            deepest_first = sorted(node.inputs, key=lambda source: -source.depth)
            stack.extend((source, False) for source in reversed(deepest_first))
    return order


def substitute(outputs: Sequence[Node], change: Callable[[Node, Node], Node], done: Container[Node] = ()) -> list[Node]:
    """Rebuild the graph once, inputs first. For each node that is not done, `change` gets a copy that reads the new
    inputs, and the node as it was."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs, done):
        new[node] = change(node.but(inputs=tuple(new.get(source, source) for source in node.inputs)), node)
    return [new[node] for node in outputs]


def evaluate(constant: Node) -> Weights:
    results: dict[Node, Weights] = {}
    for node in in_order([constant]):
        results[node] = FOLDS[node.op](node, *map(results.__getitem__, node.inputs))
    return results[constant]
