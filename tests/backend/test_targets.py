"""Lowerings that the cost model chooses for a target. Every file must be right on this CPU too."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, export, lower, quantized
from xnnlower.backend.cpus import CPUS
from xnnlower.backend.target import TARGET_NAMES


def network():
    layers = nn.Conv2d(3, 64, 7, 2, 3), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 8, 1)
    return nn.Sequential(*layers).eval(), torch.randn(1, 3, 48, 48)


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_target_is_right_here(target):
    check(*network(), target=target, tolerance=2e-5)


@pytest.mark.parametrize(("target", "convolutions"), [("armv8", 0), ("avx2", 0), ("armv9.2", 2)])
def test_convolutions_are_rewritten_unless_a_matrix_unit_runs_them(target, convolutions):
    model, x = network()
    assert lower(export(model, [x]), target=target).whole_convolutions == convolutions


@pytest.mark.parametrize(("target", "convolutions"), [("armv8", 0), ("avx512", 1), ("any", 1)])
def test_the_default_leaves_a_stem_that_avx512_runs_faster_as_it_is(target, convolutions):
    program = export(nn.Conv2d(3, 64, 7, 2, 3), [torch.randn(1, 3, 224, 224)])
    assert lower(program, target=target).whole_convolutions == convolutions


@pytest.mark.parametrize(("target", "least", "most"), [("any", 1.01, 1.05), ("armv8.2", 1.3, 1.52)])
def test_the_file_grows_within_its_limit(target, least, most):
    layers = (nn.Conv2d(48, 48, 3, padding=1) for _ in range(2)), (nn.Conv2d(128, 128, 3, padding=1) for _ in range(9))
    model = nn.Sequential(*layers[0], nn.Conv2d(48, 128, 1), *layers[1])
    program = export(model, [torch.randn(1, 48, 24, 24)])
    plain, chosen = lower(program, target="armv9.2"), lower(program, target=target, source_map=False)
    assert len(plain.pte) * least < len(chosen.pte) < len(plain.pte) * most


def test_more_threads_get_fewer_nodes():
    program = export(nn.Conv2d(16, 64, 3, padding=1), [torch.randn(1, 16, 55, 55)])
    one, many = (lower(program, target="avx2", threads=threads).ops.total() for threads in (1, 8))
    assert many < one / 2


def test_a_new_cpu_is_one_row(monkeypatch):
    model, x = network()
    monkeypatch.setattr("xnnlower.backend.target.TARGET_NAMES", ["new"])  # It is read from the rows at import.
    monkeypatch.setitem(CPUS, "new", CPUS["armv8"]._replace(kernels={}))
    assert check(model, x, target="new").whole_convolutions == 2
    monkeypatch.setitem(CPUS, "new", CPUS["armv8"])
    assert check(model, x, target="new", tolerance=2e-5).whole_convolutions == 0


def test_a_nan_is_not_spread_over_a_tile():
    model = Model(lambda m, x: m.layer(x.sqrt()).nan_to_num(0), layer=nn.Conv2d(64, 64, 3, padding=1))
    x = torch.rand(1, 64, 24, 24)
    x[0, 0, 5, 5] = -1
    check(model, x, target="avx2")


def test_a_wide_quantized_depthwise_filter_is_split():
    x = torch.randn(1, 8, 12, 12)
    lowered = check(quantized(nn.Conv2d(8, 8, 7, padding=3, groups=8), [x]), x, tolerance=2e-2)
    assert lowered.ops["DepthwiseConv2d"] == 3


def test_a_channel_shuffle_and_its_inverse():
    weight = torch.randn(32, 32, 2, 2)
    check(
        lambda x: [F.conv2d(F.channel_shuffle(F.conv2d(x, weight), n), weight) for n in (2, 16)],
        torch.randn(1, 32, 6, 6),
        target="armv8",
    )
