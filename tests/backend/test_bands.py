"""Large frames run band by band."""

import pytest
import torch
from torch import nn

from tests.lowering import Model, check, export, lower, quantized
from xnnlower import XnnpackPartitioner
from xnnlower.serialization.memory import memory_of
from xnnlower.serialization.pte import read_pte


def activations(lowered):
    return memory_of(read_pte(lowered.pte)).activations


def enlarger(width=32):
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.PReLU(width)]
    return nn.Sequential(*layers, nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2)).eval()


def segmenter():
    def forward(m, x):
        skip = m.stem(x).relu()
        inner = m.up(m.deep(nn.functional.max_pool2d(skip, 2)).relu())
        scores = m.head(torch.cat([skip, inner], 1))
        return nn.functional.interpolate(scores, scale_factor=2, mode="bilinear").amax(1)

    parts = {"stem": nn.Conv2d(3, 32, 3, 2, 1), "deep": nn.Conv2d(32, 32, 5, padding=2, groups=32)}
    return Model(forward, **parts, up=nn.ConvTranspose2d(32, 32, 2, 2), head=nn.Conv2d(64, 16, 1))


@pytest.mark.parametrize(
    ("build", "options", "tolerance"),
    [
        (enlarger, {"target": "avx2"}, 2e-5),
        (enlarger, {"target": "armv9.2"}, 1e-5),
        (enlarger, {"target": "armv8.2", "precision": "fp16"}, 1e-2),
        (segmenter, {}, 1e-5),
    ],
)
def test_a_limit_on_memory_is_kept(build, options, tolerance):
    model, x = build(), torch.randn(1, 3, 148, 120)
    whole = activations(lower(export(model, [x]), **options))
    banded = check(model, x, max_memory=0.2 + whole / 2.5e6, tolerance=tolerance, **options)
    assert activations(banded) < 0.2e6 + whole / 2.5


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantized_layers_run_in_bands(dynamic):
    x = torch.randn(1, 200, 16)
    model = quantized(nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 16)), [x], dynamic=dynamic)
    assert check(model, x, max_memory=0.05, tolerance=3e-2).ops["FullyConnected"] > 4


def test_a_dynamic_batch_runs_in_bands():
    dynamic, others = [{0: torch.export.Dim("batch", max=3)}], [(torch.randn(n, 3, 64, 32),) for n in (1, 3)]
    lowered = check(enlarger(8), torch.randn(2, 3, 64, 32), dynamic=dynamic, others=others, max_memory=0.3)
    assert lowered.ops["PReLU"] > 1


def test_a_batch_without_a_bound_counts_as_the_example():
    dynamic = [{0: torch.export.Dim.AUTO}]
    assert lower(export(enlarger(8), [torch.randn(2, 3, 64, 32)], dynamic)).ops["PReLU"] == 1


@pytest.mark.parametrize(("size", "is_banded"), [(256, True), (56, False)])
def test_the_cost_model_bands_an_inverted_residual_only_if_it_is_large(size, is_banded):
    layers = nn.Conv2d(24, 144, 1), nn.ReLU6(), nn.Conv2d(144, 144, 3, padding=1, groups=144), nn.Conv2d(144, 24, 1)
    lowered = check(nn.Sequential(*layers), torch.randn(1, 24, size, size), target="avx2")
    assert (lowered.ops["DepthwiseConv2d"] > 1) == is_banded


@pytest.mark.parametrize("limit", [0, -1, "300", float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_memory must be a positive number"):
        XnnpackPartitioner(max_memory=limit)
