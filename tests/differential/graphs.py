"""Random graphs: a hypothesis strategy for their descriptions, and the function that each describes."""

import dataclasses
import random

import executorch.kernels.quantized  # noqa: F401
import torch
from hypothesis import strategies as st

from tests.differential.operations import EXACT, NEEDS_EXACT, OPERATIONS, decomposed
from tests.lowering import peak

LARGEST_DYNAMIC = 70
_LARGEST_DYNAMIC_EXAMPLE = 64
_MOST_ELEMENTS = 20_000


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: str
    channels_last: bool
    dynamic: tuple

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
    outputs: tuple
    quantized: bool


_sizes = st.sampled_from([4, 2, 3, 6, 8, 5, 1, 7])
_shapes = st.sampled_from([4, 3, 4, 2, 4, 5, 3, 1, 0, 6, 7]).flatmap(
    lambda rank: st.tuples(*[_sizes if rank <= 5 else st.integers(1, 3)] * rank)
)
# Some rules and kernels begin only at a longer axis.
_shapes_with_a_long_axis = st.builds(
    lambda shape, axis, size: (*shape[:axis], size, *shape[axis:]),
    st.lists(_sizes, max_size=3),
    st.integers(0, 3),
    st.sampled_from([64, 96, 33, 24, 58, 130]),
)
_inputs = st.builds(
    Input,
    st.sampled_from([_shapes, _shapes, _shapes_with_a_long_axis]).flatmap(lambda shapes: shapes),
    st.sampled_from(["float32"] * 12 + ["float16", "float16", "uint8", "int32", "bool", "int64"]),
    st.sampled_from([False, False, False, True]),
    st.sampled_from([()] * 25 + [(0,), (1,), (2,), (2, 3), (0, 1)]),
)
_back = st.sampled_from([0, 0, 0, 0, 1, 2, 3])
_steps = st.tuples(
    st.sampled_from(["permute", *OPERATIONS, "convolution", "convolution", "pooling", "linear", "reshape", "binary"]),
    _back,
    st.integers(0, 5),
    st.integers(0, 2**20),
)
descriptions = st.builds(
    Description,
    st.lists(_inputs, min_size=1, max_size=2).map(tuple),
    st.lists(_steps, min_size=2, max_size=7).map(tuple),
    st.lists(st.integers(0, 6), max_size=2).map(tuple),
    st.sampled_from([False, False, False, True]),
)


class Draw(random.Random):
    """The random choices of one step."""

    def __init__(self, seed, graph):
        super().__init__(seed)
        self.graph = graph

    def axis(self, x):
        return self.randrange(x.dim())

    def constant(self, shape, dtype):
        """Often one that another step has too."""
        key = tuple(shape), dtype, self.randrange(3)
        values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(key[2])).to(dtype)
        return self.graph.constants.setdefault(key, values)

    def weight(self, shape, dtype, axis):
        values = self.constant(shape, dtype)
        if not self.graph.description.quantized or dtype != torch.float32:
            return lambda: values
        limit = self.choice([127, 127, 7])
        integers, scale = (values * limit / 3).round().clamp(-limit, limit).to(torch.int8), 1 / limit
        if axis is None or self.random() < 0.3:
            return lambda: decomposed.dequantize_per_tensor(integers, scale, 0, -127, 127, torch.int8)
        scales, zeros = scale * (0.5 + self.constant(shape[:1], dtype).abs()), torch.zeros(shape[0], dtype=torch.int64)
        return lambda: decomposed.dequantize_per_channel(integers, scales, zeros, axis, -127, 127, torch.int8)

    def dynamic_quantization(self):
        if not self.graph.description.quantized or self.random() < 0.7:
            return lambda x: x

        def quantize(x):
            scale, zero_point = decomposed.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
            integers = decomposed.quantize_per_tensor.tensor(x, scale, zero_point, -128, 127, torch.int8)
            result = decomposed.dequantize_per_tensor.tensor(integers, scale, zero_point, -128, 127, torch.int8)
            return self.graph.disturb(result, scale)

        return quantize


class Graph:
    def __init__(self, description):
        self.description = description
        self.constants, self.steps = {}, []
        self.noise = None
        self.example = self.inputs()
        values = self._as_floats(self.example)
        exact = [True] * len(values)
        for name, first, second, seed in description.steps:
            operands = [max(len(values) - 1 - back, 0) for back in (first, second)]
            if name in NEEDS_EXACT and not exact[operands[0]]:
                continue
            draw = Draw(seed, self)
            try:
                function = OPERATIONS[name](draw, values[operands[0]])
                result = function(*(values[i] for i in operands))
            except Exception:
                continue
            if result.numel() > _MOST_ELEMENTS or result.dim() > 7 or not result.isfinite().all() or peak(result) > 1e3:
                continue
            quantize = self._static_quantization(draw, result)
            self.steps.append((function, operands, quantize, name in EXACT))
            values.append(quantize(result) if quantize else result)
            exact.append(name in EXACT and not quantize and all(exact[i] for i in operands))

    def inputs(self, dynamic_size=None):
        """Random inputs. `dynamic_size(input number, axis)` may give an axis another size."""
        generator, tensors = torch.Generator().manual_seed(0), []
        for number, spec in enumerate(self.description.inputs):
            shape = [(dynamic_size and dynamic_size(number, axis)) or size for axis, size in enumerate(spec.shape)]
            values, dtype = torch.randn(shape, generator=generator), getattr(torch, spec.dtype)
            values = values if dtype.is_floating_point else values > 0 if dtype == torch.bool else values.abs() * 3
            layout = torch.channels_last if spec.channels_last and len(shape) == 4 else torch.contiguous_format
            tensors.append(values.to(dtype).clone(memory_format=layout))
        return tensors

    def dynamic_shapes(self):
        axis_size = torch.export.Dim.AUTO(min=2, max=LARGEST_DYNAMIC)
        return [dict.fromkeys(spec.dynamic_axes, axis_size) for spec in self.description.inputs]

    def __call__(self, *inputs):
        values = self._as_floats(inputs)
        for function, operands, quantize, exact in self.steps:
            result = function(*(values[i] for i in operands))
            if self.noise and not exact and result.numel():
                rounding = torch.finfo(
                    min((x.dtype for x in (result, *map(values.__getitem__, operands))), key=lambda t: t.itemsize)
                ).eps
                result = self.disturb(result, 2 * rounding * peak(result))
            values.append(quantize(result) if quantize else result)
        return [values[-1], *(values[max(len(values) - 1 - back, 0)] for back in self.description.outputs)]

    def disturb(self, x, amount):
        """While `noise` is set, errors of the size that another correct implementation may make."""
        return x + (amount * torch.randn(x.shape, generator=self.noise)).to(x.dtype) if self.noise else x

    def allowances(self, inputs):
        """For each output, how far rounding alone can move it."""
        expected = self(*inputs)
        self.noise = torch.Generator().manual_seed(0)
        try:
            runs = [self(*inputs) for _ in range(6)]
        finally:
            self.noise = None
        drifts = [max(peak(run[i].double() - clean.double()) for run in runs) for i, clean in enumerate(expected)]
        return [1e-5 * peak(clean) + 3 * drift for clean, drift in zip(expected, drifts, strict=True)]

    @staticmethod
    def _as_floats(inputs):
        return [x if x.is_floating_point() else x.float() for x in inputs]

    def _static_quantization(self, draw, example):
        if (
            not self.description.quantized
            or example.dtype != torch.float32
            or not example.numel()
            or draw.random() < 0.2
        ):
            return None
        low, high = min(example.min().item(), 0), max(example.max().item(), 0.01)
        dtype, lowest = draw.choice([(torch.int8, -128)] * 5 + [(torch.uint8, 0)])
        scale = (
            2.0 ** round(torch.tensor((high - low) / 200).log2().item()) if draw.random() < 0.5 else (high - low) / 255
        )
        parameters = scale, min(lowest - round(low / scale), lowest + 255), lowest, lowest + 255, dtype

        def quantize(x):
            result = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *parameters), *parameters)
            return self.disturb(result, scale / 2)

        return quantize
