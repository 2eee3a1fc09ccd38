"""A layer or table in each precision: what is stored, and the functions around the float operator."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e.observer import PerChannelMinMaxObserver

from xnnlower.backend.cpus import Feature
from xnnlower.backend.target import Target
from xnnlower.quantization.graph.deferred import row_blocks
from xnnlower.quantization.graph.parts import Kind, Part
from xnnlower.quantization.measuring.moments import Moments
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
    # For a weight with one scale in each row.
    rounded: Rounded | None = None
    basis: Basis | None = None
    noise: float = 0.0  # Over signal, in the results of a conditioned layer or an 8-bit table alone.

    def run(self, node: fx.Node, x: torch.Tensor) -> torch.Tensor:
        """What the node gives in this form."""
        if node.target is torch.ops.aten.embedding.default:
            return _through((*self.before, self.weight, *self.after), x)
        function, *arguments = self.weight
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
        self._forms: dict[tuple[Part, str], Form] = {}
        self._bases: dict[Moments, Basis] = {}

    def of(self, part: Part, precision: str) -> Form:
        if (part, precision) not in self._forms:
            self._forms[part, precision] = self._form(part, precision)
        return self._forms[part, precision]

    def static(self, layer: Part, finest: Callable[[torch.Tensor], torch.Tensor]) -> Form:
        """`finest` gives the smallest scales that the integer kernel takes beside a bias."""
        form = self.of(layer, "static")
        rounded = form.rounded
        assert rounded is not None
        biases = [bias.abs().reshape(-1, len(rounded.scales)).amax(0) for bias in form.biases.values()]
        scales = torch.maximum(rounded.scales, finest(torch.stack([torch.zeros_like(rounded.scales), *biases]).amax(0)))
        if torch.equal(scales, rounded.scales):
            return form
        coarser = Rounded((rounded.real() / scales[:, None]).round().to(torch.int8), scales, 8)
        return dataclasses.replace(self._by_channel(layer, coarser), biases=form.biases)

    def conditioned(self, linear: Part, bits: int) -> Form:
        """In the basis that evens out its inputs, if their moments are known."""
        if (moments := self._second_moments(linear)) is None:
            form = self._by_channel(linear, round_to_nearest(linear.weight, bits))
            return dataclasses.replace(form, before=((operators.rounded_rows,),))
        basis = self._basis(self._moments[linear])
        weight, moments = basis.of_weight(linear.weight), basis.of_moments(moments)
        rounded = self._corrected(linear, weight, bits, moments)
        form = in_basis(linear, rounded, basis, rounded.noise(weight, moments))
        return dataclasses.replace(form, biases=self._biases(linear, rounded, basis))

    def _form(self, part: Part, precision: str) -> Form:
        if part.kind is Kind.TABLE:
            return _lookup(part.weight, precision)
        if precision == "float16" and computes_in_half(self._target):
            biases = {node: bias.half() for node, bias in part.biases.items()}
            narrow, widen = (operators.cast, torch.float16), (operators.cast, torch.float32)
            return Form((operators.cast, part.weight.half(), torch.float16), biases, (narrow,), (widen,))
        if precision == "float16":
            return Form((operators.cast, part.weight.half(), torch.float32), part.biases)
        if precision in ("int4", "int8"):
            return self.conditioned(part, 4 if precision == "int4" else 8)
        if precision == "int4-groups":
            return self._in_groups(part)
        if precision == "dynamic":
            rounding = operators.rounded_rows if part.kind is Kind.LINEAR else operators.rounded_whole
            return dataclasses.replace(self.of(part, "static"), before=((rounding,),))
        return self._by_channel(part, self._rounded_to_bytes(part))

    def _by_channel(self, layer: Part, rounded: Rounded) -> Form:
        return Form(_real_channels(layer, rounded), self._biases(layer, rounded), rounded=rounded)

    def _second_moments(self, layer: Part) -> torch.Tensor | None:
        return self._moments[layer].second(self._corrects_bias(layer)) if layer in self._moments else None

    def _corrects_bias(self, layer: Part) -> bool:
        return "bias" in self._refine and layer in self._moments and len(layer.nodes) == 1

    def _biases(self, layer: Part, rounded: Rounded, basis: Basis | None = None) -> Mapping[fx.Node, torch.Tensor]:
        """They make up for what the stored matrix changes in the layer's mean result."""
        if not self._corrects_bias(layer):
            return layer.biases
        stored = operators.out_of_basis(rounded.real(), basis.gains, basis.mixer) if basis else rounded.real()
        node, means = layer.nodes[0], self._moments[layer].mean.reshape(-1, stored.shape[1], 1)
        shift = ((layer.matrix - stored).reshape(len(means), -1, stored.shape[1]) @ means).flatten()
        return {node: layer.biases.get(node, 0) + shift}

    def _corrected(
        self, layer: Part, matrix: torch.Tensor, bits: int, moments: torch.Tensor, group: int | None = None
    ) -> Rounded:
        return round_with_correction(matrix, bits, moments, group, self._moments[layer].doubt)

    def _rounded_to_bytes(self, layer: Part) -> Rounded:
        if (moments := self._second_moments(layer)) is not None:
            return self._corrected(layer, layer.matrix, 8, moments)
        if "rounding" in self._refine:
            return round_to_nearest(layer.matrix, 8)
        observer = PerChannelMinMaxObserver(qscheme=torch.per_channel_symmetric, quant_min=-127, **STOCK_OBSERVER)
        observer(layer.matrix)
        scales, _ = observer.calculate_qparams()
        return Rounded((layer.matrix * (1 / scales[:, None])).round().clamp(-127, 127).to(torch.int8), scales, 8)

    def _basis(self, moments: Moments) -> Basis:
        """Layers that read one tensor get one basis, so that it is mixed once."""
        if moments not in self._bases:
            weights = [layer.weight for layer, own in self._moments.items() if own is moments]
            second = moments.second(centred=False)
            assert second is not None
            self._bases[moments] = Basis.choose(torch.cat(weights) if weights[1:] else weights[0], second)
        return self._bases[moments]

    def _in_groups(self, layer: Part) -> Form:
        """As torchao's 8da4w recipe has them."""
        size, moments = _group_size(layer.weight), self._second_moments(layer)
        if moments is None:
            rounded = Rounded(*operators.round_groups(layer.weight, size), 4)
        else:
            rounded = self._corrected(layer, layer.weight, 4, moments, size)
        weight = (
            operators.real_groups,
            rounded.values,
            rounded.scales,
            torch.zeros_like(rounded.scales, dtype=torch.int8),
        )
        return Form(weight, self._biases(layer, rounded), ((operators.rounded_tokens,),))


def in_basis(linear: Part, rounded: Rounded, basis: Basis, noise: float) -> Form:
    before = (operators.into_basis, basis.gains, basis.mixer), (operators.rounded_rows,)
    return Form(_real_channels(linear, rounded), linear.biases, before, (), rounded, basis, noise)


def _real_channels(layer: Part, rounded: Rounded) -> Step:
    zeros = torch.zeros(len(rounded.scales), dtype=torch.int64)  # The stock partitioner can't do without.
    return operators.real_channels, layer.as_weight(rounded.values), rounded.scales, zeros, layer.output_axis


def _group_size(matrix: torch.Tensor) -> int:
    return GROUP_SIZE if matrix.shape[1] % GROUP_SIZE == 0 else matrix.shape[1]


def _lookup(table: torch.Tensor, precision: str) -> Form:
    if precision == "int8":
        rounded = round_to_nearest(table, 8)
        return Form((operators.integer_lookup, rounded.values, rounded.scales), noise=rounded.noise(table))
    rounded = round_to_nearest(table.reshape(-1, _group_size(table)), 4)
    nibbles = _packed(rounded.values.reshape(table.shape) + 8, shifts=(4, 0))
    return Form((operators.nibble_lookup, nibbles, rounded.scales.reshape(len(table), -1)))


def tied_lookup(table: torch.Tensor, linear: Form, first_row: int = 0) -> Form | None:
    """Reads the very bytes of a linear with the same weight, so that a file can store them once. None if it can't.

    Four bits in a row are too few for a lookup, so a second table of two holds what the first one misses. A file
    shares only bytes that begin a table, so it begins at the `first_row` that the linear has in four bits.
    """
    rounded, basis = linear.rounded, linear.basis
    if rounded and rounded.bits == 8:
        after = ((operators.out_of_basis, basis.gains, basis.mixer),) if basis else ()
        return Form((operators.integer_lookup, rounded.values, rounded.scales), after=after)
    if not rounded or not basis or basis.mixer is None:
        return None
    pieces = [_refined(basis.of_weight(table[rows]), rounded, rows) for rows in row_blocks(table)]
    nibbles, crumbs, steps = (torch.cat(each).roll(-first_row, 0) for each in zip(*pieces, strict=True))
    scales, zeros = rounded.scales.roll(-first_row), torch.full_like(steps, -0.5)
    # The lookup reads the halves of a byte in the other order than XNNPACK, and the mixer swaps each pair back.
    lookup = operators.refined_lookup, nibbles, scales, crumbs, steps, zeros
    before = ((operators.rotated, first_row, len(table)),) if first_row else ()
    after = ((operators.out_of_basis, basis.gains, basis.mixer[:, torch.arange(basis.block) ^ 1]),)
    return Form(lookup, before=before, after=after)


def _refined(exact: torch.Tensor, rounded: Rounded, rows: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """These rows' four bits, two more for what they miss, and the size of a step in those two."""
    missed = exact - rounded.values[rows] * rounded.scales[rows, None]
    # For normal errors, the best four levels are one standard deviation apart, at -1.5, -0.5, 0.5 and 1.5.
    steps = (missed.norm(dim=1) / missed.shape[1] ** 0.5).clamp(min=torch.finfo().tiny)
    levels = missed.div_(steps[:, None]).floor_().clamp_(-2, 1).add_(2)
    return _packed(rounded.values[rows] + 8, shifts=(0, 4)), _packed(levels, shifts=(2, 0, 6, 4)), steps


def _packed(unsigned: torch.Tensor, shifts: tuple[int, ...]) -> torch.Tensor:
    """One byte for each run of as many columns as there are shifts."""
    runs = unsigned.to(torch.uint8).unflatten(1, (-1, len(shifts)))
    return (runs << torch.tensor(shifts, dtype=torch.uint8)).sum(2, dtype=torch.uint8)
