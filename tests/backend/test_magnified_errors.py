"""A rewrite that approximates is made only where no reader magnifies its error."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, each, load_stock

MAGNIFIERS = {
    "normalize": lambda y: F.normalize(y, dim=1),
    "layer norm": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), [32], eps=1e-12),
    "logarithm": lambda y: (y.square().sum(1) + 1e-12).log(),
    "root behind pooling": lambda y: F.max_pool2d(y.relu(), 2).sqrt(),
    "root outside the delegate": lambda y: (y.erf().abs() + 1e-12).log(),
}


def half_blank():
    x = torch.randn(1, 32, 32, 32) * 10
    x[..., 14:, :] = 0
    return x


def convolved(then, bias):
    return Model(lambda m, x: then(m.layer(x)), layer=nn.Conv2d(32, 32, 3, padding=1, bias=bias))


def is_transformed(lowered):
    """Winograd's filters are larger than the layer's."""
    return len(lowered.pte) > 1.3 * 32 * 32 * 9 * 4


@pytest.mark.parametrize("name", MAGNIFIERS)
def test_a_blank_region_stays_blank(name):
    model = convolved(MAGNIFIERS[name], bias=False)
    lowered = check(model, half_blank(), target="armv8", outside=None, delegates=None, tolerance=2e-3)
    assert not is_transformed(lowered) and len(lowered.outside) == ("outside" in name)


@pytest.mark.parametrize(("then", "bias"), [(MAGNIFIERS["normalize"], True), (torch.relu, False)])
def test_winograd_stays_where_a_bias_hides_the_zeros_or_nothing_reads_them(then, bias):
    assert is_transformed(check(convolved(then, bias), half_blank(), target="armv8", tolerance=1e-3))


@pytest.mark.parametrize(
    "then",
    [
        lambda y: (y.softmax(-1) + 1e-8).log(),
        lambda y: (y.sigmoid().clamp(min=1e-5) / (1 - y.sigmoid()).clamp(min=1e-5)).log(),
    ],
    ids=["logarithm of a probability", "inverse sigmoid"],
)
def test_float16_leaves_small_shares_their_digits(then):
    model = Model(lambda m, x: m.b(then(m.a(x) * 3)), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    lowered = check(model, torch.randn(32, 64) * 2, target="armv8.2", precision="fp16", tolerance=1e-2)
    assert "FP16" in lowered.datatypes("FullyConnected")


def test_sine_and_cosine_stay_within_one():
    waves = each(lambda x: (x / 50).cos(), lambda x: (x / 50 + torch.pi / 2).sin(), lambda x: (x / 50 + torch.pi).cos())
    check(lambda x: [y.clamp(-1, 1) - y for y in waves(x)], torch.randn(20_000), tolerance=0)


def test_a_layer_takes_the_bound_of_its_silu():
    model = Model(lambda m, x: F.silu(m.layer(x)), layer=nn.Linear(4, 16))
    lowered = check(model, torch.randn(8, 4), others=[(torch.randn(8, 4) * 1e26,)], target="avx2")
    assert not lowered.ops["Clamp"]
    assert load_stock(lowered.pte)(torch.randn(8, 4) * 1e30)[0].isfinite().all()


def test_the_sigmoid_of_a_huge_value():
    x = torch.tensor([-1e30, 1e30, -3e38, 3e38, 0.5] * 8)
    check(each(torch.sigmoid, lambda x: F.silu(x.clamp(max=1))), x)
