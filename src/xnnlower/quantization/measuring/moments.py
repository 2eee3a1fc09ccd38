"""The mean and the second moments of what a layer reads, which conditioning and rounding go by."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.parts import Part

# A row with more than this many times the median energy counts as if it had just that.
_LOUDEST = 4


class Moments:
    """Weighted sums over the rows that a layer multiplies its weight with."""

    def __init__(self, width: int, with_products: bool) -> None:
        self._count, self._sum = 0.0, torch.zeros(width)
        self._products = torch.zeros(width, width) if with_products else None

    def add(self, rows: torch.Tensor) -> None:
        # A few rows, such as a transformer's first token, can be a thousand times the rest and would drown them.
        energy = rows.square().sum(1, keepdim=True).clamp(min=torch.finfo().tiny)
        weights = (_LOUDEST * energy.median() / energy).clamp(max=1).sqrt()
        rows = rows * weights
        self._count += float(weights.square().sum())
        self._sum += weights[:, 0] @ rows
        if self._products is not None:
            self._products.addmm_(rows.T, rows)

    @property
    def mean(self) -> torch.Tensor:
        return self._sum / (self._count or 1)

    @property
    def doubt(self) -> float:
        """With fewer rows than columns, rounding would fit those very rows, at the cost of all others."""
        return len(self._sum) / (self._count or 1)

    def second(self, centred: bool) -> torch.Tensor | None:
        if self._products is None or not self._count:
            return None
        products = self._products / self._count
        # A little of the mean stays, which keeps the difference positive definite in float32.
        return products.addr_(self.mean, self.mean, alpha=-0.99) if centred else products


def moments_in_turn(
    module: fx.GraphModule, linears: Collection[Part], samples: Sequence[Sequence[Any]]
) -> Iterator[tuple[Part, Moments]]:
    """For a model too large to hold the moments of all its layers, as a survey does.

    All samples go through the graph together, node by node. A layer has run by the time that it is yielded.
    """
    runs = [fx.Interpreter(module) for _ in samples]
    for run, sample in zip(runs, samples, strict=True):
        run.args_iter = iter(sample)
    pending, begun = {node: layer for layer in linears for node in layer.nodes}, dict[Part, Moments]()
    for node in module.graph.nodes:
        layer = pending.pop(node, None)
        if layer and layer not in begun:
            begun[layer] = Moments(layer.weight.shape[1], with_products=True)
        for run in runs:
            if layer:
                x: Any = run.env[node.all_input_nodes[0]]
                begun[layer].add(x.reshape(-1, x.shape[-1]))
            if pending:
                run.env[node] = run.run_node(node)
                for finished in run.user_to_last_uses.get(node, ()):
                    del run.env[finished]
        if layer and node is layer.nodes[-1]:
            yield layer, begun.pop(layer)
