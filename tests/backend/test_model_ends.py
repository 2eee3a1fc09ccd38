"""Operators at the ends of whole applications, and text models with a dynamic batch and length."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each


def test_indices_of_extremes_take_the_first_of_a_tie():
    model = each(lambda x: x.argmax(1), lambda x: x.argmin(-1, True), lambda x: tuple(x.max(1)), lambda x: x.min(0)[1])
    check(model, torch.randn(2, 5, 8, 9).round(), tolerance=0, runtime="1.4.1")


def test_a_class_map_of_any_size():
    model = Model(lambda m, x: m.layer(x).argmax(1), layer=nn.Conv2d(3, 5, 1))
    dynamic = [{2: Dim.AUTO(max=30), 3: Dim.AUTO(max=30)}]
    check(model, torch.randn(1, 3, 9, 10), dynamic=dynamic, others=[(torch.randn(1, 3, 20, 3),)], runtime="1.4.1")


def test_indices_of_nan_and_infinity():
    model = each(
        lambda a, b: (a / b).argmax(1),
        lambda a, b: (a / b).argmin(1),
        lambda a, b: a.masked_fill(b < 9, -math.inf).argmax(1),
    )
    check(model, torch.randn(200, 3).round(), torch.randn(200, 3).round(), runtime="1.4.1")


def test_indices_stay_outside_unless_the_runtime_is_named():
    lowered = check(lambda x: x.tanh().argmax(1), torch.randn(200, 3), outside=["argmax"])
    assert "runtime=" in lowered.report[0].advice


@pytest.mark.parametrize("shape", [(2, 100), (64, 1000)])
def test_few_indices_and_long_rows_stay_outside(shape):
    lowered = check(lambda x: x.tanh().argmax(1), torch.randn(shape), outside=["argmax"])
    assert "faster" in lowered.report[0].reason


@pytest.mark.parametrize("target", [{"size": (9, 100)}, {"scale_factor": (1.5, 0.4)}])
def test_cubic_and_antialiased_resizing(target):
    styles = [
        {"mode": "bicubic", "align_corners": True},
        *({"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic")),
    ]
    check(lambda x: [F.interpolate(x, **target, **style) for style in styles], torch.randn(1, 3, 20, 150))


def test_attention_with_a_dynamic_batch_and_length():
    def model(m, x, mask):
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return m.norm(x + m.out(attended.transpose(1, 2).flatten(2)))

    def inputs(batch, length):
        return torch.randn(batch, length, 32), torch.ones(batch, length).tril(1).bool()

    parts = {"qkv": nn.Linear(32, 96), "out": nn.Linear(32, 32), "norm": nn.LayerNorm(32)}
    dynamic = [{0: Dim("batch", max=4), 1: Dim("length", max=20)}] * 2
    check(Model(model, **parts), *inputs(2, 7), dynamic=dynamic, others=[inputs(1, 1), inputs(4, 20), inputs(3, 2)])


def test_static_axes_regroup_between_dynamic_ones():
    model = each(lambda x: x.unflatten(1, (2, 3, 2)).tanh(), lambda x: F.channel_shuffle(x[..., None], 3).exp())
    dynamic = [{0: Dim("batch", max=4), 2: Dim("length", max=9)}]
    check(model, torch.randn(2, 12, 5), dynamic=dynamic, others=[(torch.randn(3, 12, 8),)])
