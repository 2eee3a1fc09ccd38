"""A layer or table in each precision: what is stored, and the functions around the float operator."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e.observer import PerChannelMinMaxObserver

from xnnlower.backend.cpus import Feature
from xnnlower.backend.target import Target
from xnnlower.quantization.graph.parts import Kind, Part
from xnnlower.quantization.measuring.survey import Moments
from xnnlower.quantization.rounding import operators
from xnnlower.quantization.rounding.conditioning import Basis
from xnnlower.quantization.rounding.integers import Rounded, round_to_nearest, round_with_correction

GROUP_SIZE = 32
# With these, torchao's observers give the numbers that XNNPACKQuantizer does.
STOCK_OBSERVER: dict[str, Any] = {"dtype": torch.int8, "quant_max": 127, "eps": 2**-12}

# A function, and its arguments after the tensor that it is applied to, if there is one.
Step = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Form:
    weight: Step  # Gives the weight in float. For a table it is the lookup, which is applied to the indices.
    biases: Mapping[fx.Node, torch.Tensor] = dataclasses.field(default_factory=dict)
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()

    def run(self, node: fx.Node, x: torch.Tensor) -> torch.Tensor:
        """What the node gives in this form."""
        function, *arguments = self.weight
        if node.target is torch.ops.aten.embedding.default:
            return function(x, *arguments)
        layer: Any = node.target
        settings = {name: value for name, value in node.kwargs.items() if name != "bias"}
        y = layer(_through(self.before, x), function(*arguments), self.biases.get(node), *node.args[3:], **settings)
        return _through(self.after, y)


def _through(steps: tuple[Step, ...], x: torch.Tensor) -> torch.Tensor:
    for function, *arguments in steps:
        x = function(x, *arguments)
    return x


def computes_in_half(target: Target) -> bool:
    return target.has(Feature.FLOAT16)


class Forms:
    """Rounds each weight once for each width, however many plans are tried."""

    def __init__(self, moments: Mapping[Part, Moments], refine: Collection[str], target: Target) -> None:
        self._moments, self._refine, self._target = moments, refine, target
        self.of: Callable[[Part, str], Form] = functools.cache(self._form)
        self._bytes: Callable[[Part], Rounded] = functools.cache(self._rounded_to_bytes)
        self._basis: Callable[[Moments], Basis] = functools.cache(self._common_basis)

    def static(self, layer: Part, finest: Callable[[torch.Tensor], torch.Tensor]) -> Form:
        """`finest` gives the smallest scales that the integer kernel takes beside a bias."""
        form, rounded = self.of(layer, "static"), self._bytes(layer)
        biases = [bias.abs().reshape(-1, len(rounded.scales)).amax(0) for bias in form.biases.values()]
        scales = torch.maximum(rounded.scales, finest(torch.stack([torch.zeros_like(rounded.scales), *biases]).amax(0)))
        if torch.equal(scales, rounded.scales):
            return form
        values = (rounded.real() / scales[:, None]).round().to(torch.int8)
        return dataclasses.replace(form, weight=_by_channel(layer, Rounded(values, scales)))

    def _form(self, part: Part, precision: str) -> Form:
        if part.kind is Kind.TABLE:
            return Form(_lookup(part.weight, precision))
        if precision == "float16" and computes_in_half(self._target):
            biases = {node: bias.half() for node, bias in part.biases.items()}
            narrow, widen = (operators.cast, torch.float16), (operators.cast, torch.float32)
            return Form((operators.cast, part.weight.half(), torch.float16), biases, (narrow,), (widen,))
        if precision == "float16":
            return Form((operators.cast, part.weight.half(), torch.float32), part.biases)
        if precision == "int4":
            return self._in_rows(part)
        if precision == "int4-groups":
            return self._in_groups(part)
        rounded = self._bytes(part)
        rounding = operators.rounded_rows if part.kind is Kind.LINEAR else operators.rounded_whole
        before = ((rounding,),) if precision == "dynamic" else ()
        return Form(_by_channel(part, rounded), self._biases(part, rounded.real()), before)

    def _second_moments(self, layer: Part) -> torch.Tensor | None:
        return self._moments[layer].second(self._corrects_bias(layer)) if layer in self._moments else None

    def _corrects_bias(self, layer: Part) -> bool:
        return "bias" in self._refine and layer in self._moments and len(layer.nodes) == 1

    def _biases(self, layer: Part, stored: torch.Tensor) -> Mapping[fx.Node, torch.Tensor]:
        """They make up for what the stored matrix changes in the layer's mean result."""
        if not self._corrects_bias(layer):
            return layer.biases
        node, means = layer.nodes[0], self._moments[layer].mean.reshape(-1, stored.shape[1], 1)
        shift = ((layer.matrix - stored).reshape(len(means), -1, stored.shape[1]) @ means).flatten()
        return {node: layer.biases.get(node, 0) + shift}

    def _corrected(
        self, layer: Part, matrix: torch.Tensor, bits: int, moments: torch.Tensor, group: int | None = None
    ) -> Rounded:
        return round_with_correction(matrix, bits, moments, group, self._moments[layer].doubt)[0]

    def _rounded_to_bytes(self, layer: Part) -> Rounded:
        if (moments := self._second_moments(layer)) is not None:
            return self._corrected(layer, layer.matrix, 8, moments)
        if "rounding" in self._refine:
            return round_to_nearest(layer.matrix, 8)
        observer = PerChannelMinMaxObserver(qscheme=torch.per_channel_symmetric, quant_min=-127, **STOCK_OBSERVER)
        observer(layer.matrix)
        scales, _ = observer.calculate_qparams()
        return Rounded((layer.matrix * (1 / scales[:, None])).round().clamp(-127, 127).to(torch.int8), scales)

    def _common_basis(self, moments: Moments) -> Basis:
        """Layers that read one tensor get one basis, so that it is mixed once."""
        layers = [layer for layer, own in self._moments.items() if own is moments]
        second = moments.second(centred=False)
        assert second is not None
        return Basis.choose(torch.cat([layer.weight for layer in layers]), second)

    def _in_rows(self, layer: Part) -> Form:
        if (moments := self._second_moments(layer)) is None:
            rounded = round_to_nearest(layer.weight, 4)
            return Form(_by_channel(layer, rounded), self._biases(layer, rounded.real()), ((operators.rounded_rows,),))
        basis = self._basis(self._moments[layer])
        rounded = self._corrected(layer, basis.of_weight(layer.weight), 4, basis.of_moments(moments))
        biases = self._biases(layer, operators.out_of_basis(rounded.real(), basis.gains, basis.mixer))
        before = (operators.into_basis, basis.gains, basis.mixer), (operators.rounded_rows,)
        return Form(_by_channel(layer, rounded), biases, before)

    def _in_groups(self, layer: Part) -> Form:
        """As torchao's 8da4w recipe has them."""
        size, moments = _group_size(layer.weight), self._second_moments(layer)
        if moments is None:
            values, scales = operators.round_groups(layer.weight, size)
        else:
            rounded = self._corrected(layer, layer.weight, 4, moments, size)
            values, scales = rounded.values, rounded.scales.reshape(len(layer.weight), -1)
        weight = operators.real_groups, values, scales, torch.zeros_like(scales, dtype=torch.int8)
        return Form(weight, self._biases(layer, operators.real_groups(*weight[1:])), ((operators.rounded_tokens,),))


def _group_size(matrix: torch.Tensor) -> int:
    return GROUP_SIZE if matrix.shape[1] % GROUP_SIZE == 0 else matrix.shape[1]


def _by_channel(layer: Part, rounded: Rounded) -> Step:
    zeros = torch.zeros(len(rounded.scales), dtype=torch.int64)  # The stock partitioner can't do without.
    return operators.real_channels, layer.as_weight(rounded.values), rounded.scales, zeros, layer.output_axis


def _lookup(table: torch.Tensor, precision: str) -> Step:
    if precision == "int8":
        rounded = round_to_nearest(table, 8)
        return operators.integer_lookup, rounded.values, rounded.scales
    rounded = round_to_nearest(table.reshape(-1, _group_size(table)), 4)
    unsigned = (rounded.values.reshape(table.shape) + 8).to(torch.uint8)
    return operators.nibble_lookup, (unsigned[:, 0::2] << 4) | unsigned[:, 1::2], rounded.scales.reshape(len(table), -1)
