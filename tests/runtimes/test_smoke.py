"""A few files on the oldest runtime and on emulated Arm. `make test-smoke` runs them, and so does CI."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.lowering import Model, export, lower, quantized
from tests.runtimes.replaying import eager_calls, replay
from tests.runtimes.wheels import RELEASES, runner_of
from xnnlower.stock.emulator import CPUS, emulator


def convolutional():
    layers = nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 5, groups=32)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2)).eval(), [(torch.randn(1, 3, 32, 32),)], None


def transformer():
    """Its first call is shorter than the example, which older runtimes plan their memory by."""
    block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = Model(lambda m, x: m.block(x + (x * m.rates).sin()), block=block, rates=torch.rand(32))
    return model, [(torch.randn(1, n, 32),) for n in (2, 12, 6)], [{1: Dim("length", min=2, max=12)}]


def integers():
    model, samples, _ = convolutional()
    return quantized(model, samples[0]), samples, None


def hold(runner, case, tolerance, **options):
    model, samples, dynamic = case()
    lowered = lower(export(model, samples[-1], dynamic), **options)
    assert len(lowered.graphs) == 1 and not lowered.outside
    replay(runner, lowered.pte, eager_calls(model, samples, tolerance))


@pytest.mark.parametrize(("case", "tolerance"), [(convolutional, 2e-5), (transformer, 2e-5), (integers, 3e-2)])
def test_the_oldest_runtime(case, tolerance):
    hold(runner_of(RELEASES[0]), case, tolerance, runtime="1.0")


@pytest.mark.parametrize(
    ("case", "precision", "tolerance"),
    [
        (convolutional, "fp32", 2e-5),
        (convolutional, "fp16", 2e-2),
        (transformer, "fp16", 2e-2),
        (integers, "fp32", 3e-2),
    ],
)
def test_arm(case, precision, tolerance):
    hold(emulator(CPUS["armv8.2"]), case, tolerance, target="armv8.2", precision=precision)
