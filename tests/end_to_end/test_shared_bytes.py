"""Layers whose filters have the same bytes, but are packed differently."""

import copy

import pytest
import torch
from executorch.extension.pybindings import _C as bindings
from torch import nn
from torch.nn import functional

from tests.lowering import Model, assert_matches, check, quantized


def two_scales():
    first = nn.Linear(128, 128, bias=False)
    second = copy.deepcopy(first)
    second.weight.data *= 2
    model, x = Model(lambda m, x: [m.first(x), m.second(x)], first=first, second=second), torch.randn(2, 128)
    return quantized(model, (x,), dynamic=True), x, 2


def two_biases():
    first, second = nn.Linear(128, 128), nn.Linear(128, 128)
    second.weight = first.weight
    second.bias.data += 1
    model, x = Model(lambda m, x: [m.first(x), m.second(x)], first=first, second=second), torch.randn(2, 128)
    return quantized(model, (x,), dynamic=True), x, 2


def two_input_scales():
    model, x = Model(lambda m, x: m.layer(m.layer(x).relu()), layer=nn.Linear(128, 128)), torch.randn(2, 128)
    return quantized(model, (x,)), x, 1


def two_shapes():
    def function(m, x):
        return [functional.linear(x, m.w), functional.linear(x[:, :64], m.w.view(256, 64)), x @ m.w]

    return Model(function, w=torch.randn(128, 128)), torch.randn(2, 128), 4


@pytest.mark.parametrize("build", [two_scales, two_biases, two_input_scales, two_shapes])
def test_weight_cache_tells_them_apart_in_a_buffer(build):
    """In a buffer, equal bytes have one address, which is what the cache goes by."""
    model, x, bytes_per_weight = build()
    lowered = check(model, x, tolerance=2e-2)
    assert len(lowered.pte) < 128 * 128 * (bytes_per_weight + 0.5)
    program = bindings._load_program_from_buffer(lowered.pte)
    assert_matches(program.load_method("forward")([x]), model(x), 2e-2)
