"""Small .pte programs, each exported once, with inputs and the results that eager PyTorch gives."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from xnnlower import XnnpackPartitioner
from xnnlower.support.tensors import to_numpy

PARTITIONERS = {"stock": StockPartitioner, "xnnlower": XnnpackPartitioner}


@dataclass
class Exported:
    module: nn.Module
    example: tuple
    pte: bytes
    data: list = field(default_factory=list)  # The .ptd files.
    tolerance: float = 1e-4

    @property
    def inputs(self):
        return [to_numpy(value) for value in self.example]

    def assert_matches(self, results, inputs=None):
        expected = self.module(*(self.example if inputs is None else map(torch.from_numpy, inputs)))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for result, value in zip(results, map(to_numpy, expected), strict=True):
            if not isinstance(value, np.ndarray):
                assert result == value
                continue
            assert (result.dtype, result.shape) == (value.dtype, value.shape)
            np.testing.assert_allclose(result.astype(float), value.astype(float), self.tolerance, self.tolerance)


def export(module, example, by="stock", dynamic_shapes=None, config=None, tolerance=1e-4, **options):
    program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    lowered = to_edge_transform_and_lower(program, partitioner=[PARTITIONERS[by](**options)]).to_executorch(config)
    data = [bytes(file) for file in lowered._tensor_data.values()]
    return Exported(module, example, lowered.buffer, data, tolerance)


class Function(nn.Module):
    """A module from a function, which gets the module first and finds `members` on it."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


PROGRAMS = {}


def program(build):
    """Register a fully delegated program. It is built once for each partitioner."""

    built = {}

    def get(by="stock"):
        if by not in built:
            torch.manual_seed(0)
            built[by] = build(by)
        return built[by]

    PROGRAMS[build.__name__] = get
    return get


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.head = nn.Linear(4, 5)
        self.eval()

    def forward(self, image):
        x = F.max_pool2d(F.relu(self.stem(image)), 2, 2)
        x = F.relu(x + self.depthwise(x))
        return self.head(x.mean((-1, -2), keepdim=True).flatten(1))


@program
def classifier(by):
    return export(Classifier(), (torch.randn(2, 3, 8, 8),), by)


@program
def dynamic_image(by):
    module = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Hardswish(), nn.Conv2d(4, 2, 1)).eval()
    axes = {0: torch.export.Dim("batch", max=4), 2: torch.export.Dim("height", max=24)}
    return export(module, (torch.randn(2, 3, 8, 6),), by, dynamic_shapes=(axes,))


@program
def channels_last(by):
    module = nn.Conv2d(3, 4, 3).eval()
    return export(module, (torch.randn(2, 3, 7, 6).to(memory_format=torch.channels_last),), by)


def scaled_linear():
    return Function(
        lambda m, x: torch.sigmoid(m.linear(x) * m.scale), linear=nn.Linear(6, 4), scale=nn.Parameter(torch.randn(4))
    )


@program
def inline_blob(by):
    config = ExecutorchBackendConfig(extract_delegate_segments=False)
    return export(scaled_linear(), (torch.randn(3, 6),), by, config=config)


@program
def external_constants(by):
    module = Function(lambda m, x: (x * m.scale, m.scale), scale=nn.Parameter(torch.randn(4)))
    return export(module, (torch.randn(3, 4),), by, config=ExecutorchBackendConfig(external_constants=True))


@program
def odd_boundary(by):
    def forward(module, x, unused, count, flag, scalar):
        y = torch.sigmoid(x)
        return y, x, y, module.table, count, None, torch.tanh(scalar)

    module = Function(forward, table=nn.Parameter(torch.randn(2, 2)))
    return export(module, (torch.randn(2, 3), torch.arange(3), 7, True, torch.randn(())), by)


@program
def dynamic_rows(by):
    module = Function(lambda m, x: F.relu(m.linear(x).reshape(-1, 2)), linear=nn.Linear(6, 4))
    return export(module, (torch.randn(3, 6),), by, dynamic_shapes=(({0: torch.export.Dim("rows", max=9)},),))


@program
def half_precision(by):
    module = nn.Sequential(nn.Linear(8, 4), nn.ReLU()).half().eval()
    return export(module, (torch.randn(3, 8).half(),), by, tolerance=1e-2)


def quantized(module, example, **options):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, **options))
    prepared = prepare_pt2e(torch.export.export(module, example).module(), quantizer)
    prepared(*example)
    return convert_pt2e(prepared)


@program
def static_quantized(by):
    example = (torch.randn(2, 3, 8, 8),)
    return export(quantized(Classifier(), example), example, by, tolerance=2e-2)


@program
def dynamic_quantized(by):
    example = (torch.randn(3, 8),)
    return export(quantized(nn.Linear(8, 4).eval(), example, is_dynamic=True), example, by, tolerance=3e-2)


@functools.cache
def one_delegate_for_each_op():
    return export(scaled_linear(), (torch.randn(3, 6),), per_op_mode=True)


@functools.cache
def partly_delegated():
    module = Function(lambda _, x: x.tanh().erf().erf().sigmoid())
    return export(module, (torch.randn(3, 4),))
