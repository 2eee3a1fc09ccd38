"""Estimates what each part in each precision adds to the outputs' noise, for all parts at once.

A small error e in a tensor changes the outputs by J e. The gradient g of a random projection of the outputs has
E[(g e)²] = |J e|², so one backward pass prices the errors of every layer, and the time is linear in the layers.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from xnnlower.backend.reading.calls import value_of
from xnnlower.quantization.graph.parts import Kind, Part, channel_axis
from xnnlower.quantization.measuring.grids import Grid
from xnnlower.quantization.measuring.interpreter import Run, Samples
from xnnlower.quantization.quantizer import Quantizer

_HALF = torch.finfo(torch.float16)


@dataclasses.dataclass(frozen=True)
class Losses:
    """Noise over signal, in power. They add up."""

    of_parts: dict[tuple[Part, str], float]  # Without the rounding of a static part's inputs and results.
    of_tensors: dict[fx.Node, float]


def estimate_losses(
    quantizer: Quantizer, options: Mapping[Part, Collection[str]], grids: Mapping[fx.Node, Grid], samples: Samples
) -> Losses:
    probe = _Probe(quantizer, options, grids)
    totals: dict[Any, float] = collections.defaultdict(float)
    for number, sample in enumerate(samples):
        if number % 4 == 0:
            quantizer.progress(f"Measuring what each layer loses: sample {number + 1} of {len(samples)}")
        for key, loss in probe.losses(sample):
            totals[key] += math.inf if math.isnan(loss) else loss / len(samples)
    of_parts = {(part, precision): totals[part, precision] for part in options for precision in options[part]}
    return Losses(of_parts, {tensor: totals[tensor] for tensor in grids})


def with_gradient(result: torch.Tensor, see: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """What takes the place of a node's result, so that a backward pass shows `see` its gradient."""
    if not result.requires_grad:
        result = result.detach().requires_grad_().clone()  # A leaf must not be changed in place.
    result.register_hook(see)
    return result


@dataclasses.dataclass
class _Error:
    key: Any
    values: torch.Tensor
    axis: int  # Channels are rounded apart, while the errors along the other axes may add up.
    loss: float  # As if the outputs had the tensor's own noise, until a gradient says better.

    def weigh(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            effects = (gradient * self.values).movedim(self.axis, 0)
            loss = float(effects.reshape(len(effects), -1).sum(1).square().sum())
            self.loss = loss if math.isfinite(loss) else self.loss  # A root at 0 has no finite gradient.


class _Probe(Run):
    def __init__(
        self, quantizer: Quantizer, options: Mapping[Part, Collection[str]], grids: Mapping[fx.Node, Grid]
    ) -> None:
        super().__init__(quantizer.module, quantizer.program)
        self._forms, self._grids, self._options = quantizer.forms, grids, options
        self._owners = {node: part for part in options if part.kind is not Kind.JOIN for node in part.nodes}
        self._ends = _last_floats(quantizer.module.graph)
        self._random = torch.Generator().manual_seed(0)

    def losses(self, sample: list[Any]) -> list[tuple[Any, float]]:
        self._errors: list[_Error] = []
        self._projection = torch.zeros(())
        with torch.enable_grad():
            self.afresh(sample)
            # An operator may have no derivative, or overwrite what one needs.
            with contextlib.suppress(RuntimeError):
                self._projection.backward()
        return [(error.key, error.loss) for error in self._errors]

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or not result.numel():
            return result
        with torch.no_grad():
            energy = max(float(result.square().sum()), 1e-30) if node in self._owners or node in self._grids else 1
            errors = [
                _Error(key, values, axis, float(values.square().sum()) / energy)
                for key, values, axis in self._errors_of(node, result)
            ]
        for error in errors:
            result = with_gradient(result, error.weigh)
        self._errors += errors
        if node in self._ends:
            finite = result.float().nan_to_num(0, 0, 0)
            direction = torch.randn(result.shape, generator=self._random) / finite.detach().norm().clamp(min=1e-15)
            self._projection = self._projection + (finite * direction).sum()
        return result

    def _errors_of(self, node: fx.Node, y: torch.Tensor) -> list[tuple[Any, torch.Tensor, int]]:
        errors: list[tuple[Any, torch.Tensor, int]] = []
        if node in self._grids:
            errors.append((node, torch.atleast_1d(self._grids[node].rounded(y) - y), 1 if y.dim() == 4 else -1))
        part = self._owners.get(node)
        for precision in self._options[part] if part else ():
            assert part is not None
            x = self.env[part.sources(node)[0]]
            assert isinstance(x, torch.Tensor)
            if precision == "float16":
                # Eager is slow in float16, and rounds less than Arm. Other inputs will reach further than these.
                fits = max(x.abs().max(), y.abs().max()) < _HALF.max / 4
                error = torch.randn(y.shape, generator=self._random) * y * (_HALF.eps if fits else math.inf)
            else:
                error = self._forms.of(part, precision).run(node, x) - y
            errors.append(((part, precision), error, channel_axis(part)))
        return errors


def _last_floats(graph: fx.Graph) -> set[fx.Node]:
    """The outputs. For one of integers, such as a class, the floats that it was chosen from."""
    pending, ends = {graph.output_node()}, set()
    for node in reversed(graph.nodes):
        if node in pending:
            value = value_of(node)
            is_float = node.op != "output" and isinstance(value, torch.Tensor) and value.is_floating_point()
            ends.add(node) if is_float else pending.update(node.all_input_nodes)
    return ends
