"""Tunes the scales of rounded weights and the gains of their inputs, so that the logits come closer to the original's.

Rounding fits each layer by itself. This lets each make up for the others, at no cost in the file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from xnnlower.quantization.graph.stored import add_buffer, drop_unused_tensors, operands
from xnnlower.quantization.journal import Journal
from xnnlower.quantization.rounding import operators
from xnnlower.quantization.rounding.simulation import Simulation
from xnnlower.support.report import Progress

_RATE, _WARMING_STEPS = 1.5e-3, 3
_JUDGING_EVERY = 12  # Of the samples. These are left out of the descent, and say whether it helped.

_Samples = Sequence[Sequence[Any]]
_Logarithms = Mapping[str, torch.Tensor]  # Of the factors for a buffer, by its name.


def tune_scales(
    module: fx.GraphModule, original: fx.GraphModule, samples: _Samples, progress: Progress, journal: Journal
) -> None:
    """Change the module in place, unless that does not help on other samples, or there are too few to tell."""
    if len(samples) < _JUDGING_EVERY:
        return
    if (logarithms := journal.get("tuning")) is None:
        journal.put("tuning", logarithms := _helpful_factors(module, original, samples, progress))
    for node in _readers(module):
        if (name := _buffer_of(node)) in logarithms:
            tuned = module.get_buffer(name) * logarithms[name].exp()
            with module.graph.inserting_before(node):  # A tied table's lookup keeps the old buffer.
                node.update_arg(1, add_buffer(module, f"{name}_tuned", tuned))
    drop_unused_tensors(module)
    module.recompile()


def _helpful_factors(
    module: fx.GraphModule, original: fx.GraphModule, samples: _Samples, progress: Progress
) -> _Logarithms:
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist()
    count = len(samples) // _JUDGING_EVERY
    judging, steps = [samples[i] for i in order[:count]], [samples[i] for i in order[count:]]
    sizes = {name: len(module.get_buffer(name)) for name in map(_buffer_of, _readers(module))}
    logarithms = {name: torch.zeros(size, requires_grad=True) for name, size in sizes.items()}

    def loss(sample: Sequence[Any]) -> torch.Tensor:
        """The divergence, but for a constant."""
        with torch.no_grad():
            wanted = original(*sample).flatten(0, -2).softmax(-1)
        return functional.cross_entropy(_Scaled(module, logarithms).run(*sample).flatten(0, -2), wanted)

    with torch.no_grad():
        before = sum(map(loss, judging))
    optimizer = torch.optim.Adam(logarithms.values(), betas=(0.9, 0.99), eps=1e-10)
    for step, sample in enumerate(steps):
        progress(f"Tuning scales, step {step + 1} of {len(steps)}")
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARMING_STEPS, 1) * (1 - step / len(steps))
        with torch.enable_grad():
            loss(sample).backward(inputs=list(logarithms.values()))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {name: x.detach() for name, x in logarithms.items()} if sum(map(loss, judging)) < before else {}


class _Scaled(Simulation):
    """A row's factor is applied to its result, so that no gradient has the size of a weight."""

    def __init__(self, module: fx.GraphModule, logarithms: _Logarithms) -> None:
        super().__init__(module, rounds_inputs=False)
        self._logarithms = logarithms

    def run_node(self, node: fx.Node) -> Any:
        if node.target is operators.into_basis:
            x, gains, mixer = self.fetch_args_kwargs_from_env(node)[0]
            return operators.into_basis(x, gains * self._logarithms[_buffer_of(node)].exp(), mixer)
        if not _is_rounded_linear(node):
            return super().run_node(node)
        x, weight, bias = self.fetch_args_kwargs_from_env(node)[0]
        result = functional.linear(x, weight) * self._logarithms[_buffer_of(operands(node)[1])].exp()
        return result if bias is None else result + bias


def _is_rounded_linear(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.linear.default and operands(node)[1].target is operators.real_channels


def _readers(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes whose second operand is tuned. Experts keep their scales, since each sees too few tokens."""
    weights = [operands(node)[1] for node in module.graph.nodes if _is_rounded_linear(node)]
    return [*weights, *module.graph.find_nodes(op="call_function", target=operators.into_basis)]


def _buffer_of(reader: fx.Node) -> str:
    return str(operands(reader)[1].target)
