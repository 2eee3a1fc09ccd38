"""The function that a description stands for, and how far a correct lowering of it may be from eager."""

import dataclasses
import math
import random
from collections.abc import Callable

import executorch.kernels.quantized  # noqa: F401
import torch

from tests.differential.operations import OPERATIONS, Operation, decomposed
from tests.lowering import peak

LARGEST_DYNAMIC = 70
_LARGEST_DYNAMIC_EXAMPLE = 64
_MOST_ELEMENTS = 20_000
_FLOAT, _HALF = torch.finfo(torch.float32), torch.finfo(torch.float16)


@dataclasses.dataclass(frozen=True)
class Options:
    flow: str = "transform"
    target: str = "any"
    precision: str = "fp32"
    runtime: str | None = None
    also_without_passes: bool = False
    threads: int | None = None
    max_memory: float | None = None


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: str = "float32"
    channels_last: bool = False
    dynamic: tuple = ()
    blank: str | None = None  # Where it is zero: at the "end" as padded sound, at the "borders" as a letterbox, "all".
    size: float = 1

    @property
    def dynamic_axes(self):
        return [
            axis
            for axis, size in enumerate(self.shape)
            if axis in self.dynamic and 1 < size <= _LARGEST_DYNAMIC_EXAMPLE
        ]


@dataclasses.dataclass(frozen=True)
class Description:
    inputs: tuple
    steps: tuple  # (operation, first operand, second operand, seed). Operands count back from the latest value.
    outputs: tuple = ()
    quantization: str | None = None  # Of the "weights", and also "dynamic" or "static" of the other values.

    @property
    def is_dynamic(self):
        return any(spec.dynamic_axes for spec in self.inputs)


@dataclasses.dataclass(frozen=True)
class Step:
    operation: Operation
    function: Callable
    operands: list
    quantize: Callable | None


class Draw(random.Random):
    """The random choices of one step."""

    def __init__(self, seed, graph):
        super().__init__(seed)
        self.graph, self.quantization = graph, graph.description.quantization

    def axis(self, x):
        return self.randrange(x.dim())

    def constant(self, shape, dtype):
        """Often one that another step has too."""
        key = tuple(shape), dtype, self.randrange(3)
        values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(key[2])).to(dtype)
        return self.graph.constants.setdefault(key, values)

    def weight(self, shape, dtype, axis, size=1):
        values = self.constant(shape, dtype)
        if not self.quantization or dtype != torch.float32:
            values = values if size == 1 else values * size
            return lambda: values
        limit = self.choice([127, 127, 7])
        integers, scale = (values * limit / 3).round().clamp(-limit, limit).to(torch.int8), size / limit
        if axis is None or self.random() < 0.3:
            return lambda: decomposed.dequantize_per_tensor(integers, scale, 0, -127, 127, torch.int8)
        scales, zeros = scale * (0.5 + self.constant(shape[:1], dtype).abs()), torch.zeros(shape[0], dtype=torch.int64)
        return lambda: decomposed.dequantize_per_channel(integers, scales, zeros, axis, -127, 127, torch.int8)

    def dynamic_quantization(self):
        if not (self.quantization == "dynamic" or (self.quantization == "static" and self.random() < 0.3)):
            return lambda x: x

        def quantize(x):
            if self.graph.is_probing:
                return x
            scale, zero_point = decomposed.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
            integers = decomposed.quantize_per_tensor.tensor(x, scale, zero_point, -128, 127, torch.int8)
            result = decomposed.dequantize_per_tensor.tensor(integers, scale, zero_point, -128, 127, torch.int8)
            # XNNPACK chooses a scale for each row, so its roundings are other ones.
            return self.graph.disturb(result, scale / 2)

        return quantize

    def static_quantization(self, example):
        if self.quantization != "static" or example.dtype != torch.float32 or not example.numel():
            return None
        if self.random() < 0.2:
            return None
        low, high = min(example.min().item(), 0), max(example.max().item(), 0.01)
        dtype, lowest = self.choice([(torch.int8, -128)] * 5 + [(torch.uint8, 0)])
        scale = 2.0 ** round(math.log2((high - low) / 200)) if self.random() < 0.5 else (high - low) / 255
        parameters = scale, min(lowest - round(low / scale), lowest + 255), lowest, lowest + 255, dtype

        def quantize(x):
            # An integer kernel rounds its bias and its multiplier, so it may land on the next step.
            x = self.graph.disturb(x, scale / 3)
            return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *parameters), *parameters)

        return quantize


class Graph:
    def __init__(self, description, options):
        self.description, self.options = description, options
        self.constants, self.steps = {}, []
        self._noise, self.is_probing = None, False
        self.example = self.inputs()
        values = _as_floats(self.example)
        exact = [True] * len(values)
        for name, first, second, seed in description.steps:
            operation, operands = OPERATIONS[name], [max(len(values) - 1 - back, 0) for back in (first, second)]
            if (operation.needs_exact and not exact[operands[0]]) or (
                operation.is_respelled and options.flow != "transform"
            ):
                continue
            draw = Draw(seed, self)
            try:
                function = operation.build(draw, values[operands[0]])
                result = function(*(values[i] for i in operands))
            except Exception:
                continue
            if result.numel() > _MOST_ELEMENTS or result.dim() > 7 or not result.isfinite().all() or peak(result) > 1e3:
                continue
            quantize = draw.static_quantization(result)
            self.steps.append(Step(operation, function, operands, quantize))
            values.append(quantize(result) if quantize else result)
            exact.append(operation.exact and not quantize and all(exact[i] for i in operands))

    def inputs(self, dynamic_size=None):
        """Random inputs. `dynamic_size(input number, axis)` may give an axis another size."""
        generator, tensors = torch.Generator().manual_seed(0), []
        for number, spec in enumerate(self.description.inputs):
            shape = [(dynamic_size and dynamic_size(number, axis)) or size for axis, size in enumerate(spec.shape)]
            values = _blanked(torch.randn(shape, generator=generator) * spec.size, spec.blank)
            dtype = getattr(torch, spec.dtype)
            values = values if dtype.is_floating_point else values > 0 if dtype == torch.bool else values.abs() * 3
            layout = torch.channels_last if spec.channels_last and len(shape) == 4 else torch.contiguous_format
            tensors.append(values.to(dtype).clone(memory_format=layout))
        return tensors

    def dynamic_shapes(self):
        axis_size = torch.export.Dim.AUTO(min=2, max=LARGEST_DYNAMIC)
        return [dict.fromkeys(spec.dynamic_axes, axis_size) for spec in self.description.inputs]

    def __call__(self, *inputs):
        return self._outputs(self._values(inputs))

    def disturbed_runs(self, inputs):
        """Outputs without end, each with errors at every step of the size that a correct lowering may make there."""
        clean = self._values(inputs)
        blanks, noise = self._blank_regions(clean), torch.Generator().manual_seed(0)
        while True:
            self._noise = noise
            try:
                values = self._disturbed_values(clean, blanks)
            finally:
                self._noise = None
            yield self._outputs(values)

    def disturb(self, x, amount, relative=False, bounds=None):
        """Changes nothing outside a disturbed run."""
        if not self._noise:
            return x
        # Equal values are rounded alike, so a part of the error is common to all, and no sum averages it away.
        own, common = torch.randn(x.shape, generator=self._noise), torch.randn((), generator=self._noise)
        moved = x + amount * (own + common / 2) * (x if relative else 1)
        # A sum that cancels can come out as exactly zero.
        moved = moved if relative else moved.where(moved.abs() > amount / 2, 0)
        return (moved.clamp(*bounds) if bounds else moved).to(x.dtype)

    def _values(self, inputs):
        values = _as_floats(inputs)
        for step in self.steps:
            result = step.function(*(values[i] for i in step.operands))
            values.append(step.quantize(result) if step.quantize else result)
        return values

    def _outputs(self, values):
        return [values[-1], *(values[max(len(values) - 1 - back, 0)] for back in self.description.outputs)]

    def _disturbed_values(self, clean, blanks):
        all_in_half = self.options.precision == "fp16"
        inputs = clean[: len(self.example)]
        values = [self.disturb(x, _HALF.eps / 2, relative=True) if all_in_half else x for x in inputs]
        for step in self.steps:
            operation = step.operation
            x, y = ((clean if operation.needs_exact else values)[i] for i in step.operands)
            result = step.function(x.masked_fill(blanks[step.operands[0]], 0) if operation.magnifies else x, y)
            if all_in_half or (not operation.exact and torch.float16 in (x.dtype, y.dtype, result.dtype)):
                result = self.disturb(result, operation.float16_roundings * _HALF.eps * max(peak(result), _HALF.tiny))
            elif not operation.exact:
                result = self.disturb(result, operation.float32_roundings * _FLOAT.eps * peak(result))
            values.append(step.quantize(result) if step.quantize else result)
        return values

    def _blank_regions(self, clean):
        """For each value, the zeros that come from the inputs' zeros alone.

        Every other input is made NaN, which marks all that it reaches. Uneven factors undo what only cancels.
        """
        values = [x.where(x == 0, math.nan) for x in clean[: len(self.example)]]
        self.is_probing, generator = True, torch.Generator().manual_seed(0)
        try:
            for step in self.steps:
                result = step.function(*((clean if step.operation.needs_exact else values)[i] for i in step.operands))
                values.append(result * (1 + torch.rand(result.shape, generator=generator) / 50).to(result.dtype))
        finally:
            self.is_probing = False
        return [(probed == 0) & (value == 0) for probed, value in zip(values, clean, strict=True)]


def _as_floats(inputs):
    return [x if x.is_floating_point() else x.float() for x in inputs]


def _blanked(values, where):
    if where == "all" or (where and not values.dim()):
        return torch.zeros_like(values)
    if where:
        rows = values.movedim({2: 0, 4: 2}.get(values.dim(), -1), 0)
        margin = len(rows) // 3
        rows[len(rows) // 2 if where == "end" else len(rows) - margin :] = 0
        rows[: margin if where == "borders" else 0] = 0
    return values
