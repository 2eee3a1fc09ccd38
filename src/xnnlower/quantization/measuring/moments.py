"""What calibration samples say about a graph's linears: what each one reads, and how much its errors matter."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

Sample = tuple[Any, ...]
# From the graph's outputs to a scalar whose gradient is a random direction of the kind that the user cares about.
Loss = Callable[[Any], torch.Tensor]

# A row with more than this many times the median energy counts as if it had just that.
_LOUDEST = 4


def input_moments(
    module: fx.GraphModule, linears: Collection[fx.Node], samples: Sequence[Sample]
) -> Iterator[tuple[fx.Node, torch.Tensor]]:
    """Each linear with the mean of x xᵀ over its inputs x.

    All samples go through the graph together, node by node, so only one layer's moments exist at a time. A linear
    has run by the time that it is yielded.
    """
    runs = [fx.Interpreter(module) for _ in samples]
    for run, sample in zip(runs, samples, strict=True):
        run.args_iter = iter(sample)
    pending = set(linears)
    for node in module.graph.nodes:
        moments = _moments([run.env[node.all_input_nodes[0]] for run in runs]) if node in pending else None
        pending.discard(node)
        for run in runs if pending else ():
            run.env[node] = run.run_node(node)
            for finished in run.user_to_last_uses.get(node, ()):
                del run.env[finished]
        if moments is not None:
            yield node, moments


def _moments(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    width = inputs[0].shape[-1]
    total, count = torch.zeros(width, width), 0
    for rows in (x.reshape(-1, width) for x in inputs):
        rows = rows * row_weights(rows)
        total.addmm_(rows.T, rows)
        count += len(rows)
    return total.div_(count)


def row_weights(rows: torch.Tensor) -> torch.Tensor:
    """A few rows, such as a transformer's first token, can be a thousand times the rest and would drown them."""
    energy = rows.square().sum(1, keepdim=True).clamp(min=torch.finfo().tiny)
    return (_LOUDEST * energy.median() / energy).clamp(max=1).sqrt()


def sensitivities(
    module: fx.GraphModule, linears: Collection[fx.Node], samples: Sequence[Sample], loss: Loss
) -> dict[fx.Node, torch.Tensor]:
    """For each output of each linear, the loss's square gradient, summed over the rows. Errors cost in proportion."""
    totals: dict[fx.Node, Any] = collections.defaultdict(float)

    class Watcher(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if node not in linears:
                return result

            def add(gradient: torch.Tensor) -> None:
                totals[node] += gradient.reshape(-1, gradient.shape[-1]).square().sum(0)

            # A copy, since a leaf must not be changed in place.
            result = result if result.requires_grad else result.requires_grad_().clone()
            result.register_hook(add)
            return result

    with torch.enable_grad():
        for sample in samples:
            loss(Watcher(module).run(*sample)).backward()
    return dict(totals)
