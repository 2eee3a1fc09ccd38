import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, each

FLOWS = ["transform", "to_backend"]


@pytest.mark.parametrize("flow", FLOWS)
def test_activations(flow):
    model = each(
        *(F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.silu, F.mish, F.softplus, F.gelu, F.selu, F.glu),
        *(torch.sigmoid, torch.tanh, F.logsigmoid),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.elu(x, 0.3),
        lambda x: F.elu(x, -1.0),
        lambda x: F.celu(x, 2.0),
        lambda x: F.leaky_relu(x, 0.0),
        lambda x: F.leaky_relu(x, 3.0),
        lambda x: F.softplus(x, 2.0, 1.0),
        lambda x: F.threshold(x, 0.5, -2.0),
        lambda x: x.clamp(2, 1),
    )
    x = torch.linspace(-6, 6, 96).reshape(4, 24)
    check(model, x, others=[(x * 30,)], flow=flow)


@pytest.mark.parametrize("shape", [(5,), (2, 3), (2, 3, 4), (2, 3, 4, 5), (1, 3, 2, 2, 2)])
def test_prelu_at_any_rank(shape):
    model = Model(lambda m, x: (m.one(x), m.many(x)), one=nn.PReLU(), many=nn.PReLU(3 if len(shape) > 1 else 1))
    model.many.weight.data.normal_()
    check(model, torch.randn(shape))


def test_arithmetic_with_scalars_alpha_and_broadcasting():
    model = each(
        lambda a, b: torch.add(a, b, alpha=-2.5),
        lambda a, b: torch.sub(b, a, alpha=3),
        lambda a, b: torch.rsub(a, 2, alpha=0.5),
        lambda a, b: (a * b).relu(),
        lambda a, b: 3 / b + a / 7,
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: torch.maximum(b, a * 0),
        lambda a, b: a.clamp(-b.abs(), b.abs()),
        lambda a, b: a.trunc() + b.sign() + a.floor() - a.ceil(),
    )
    check(model, torch.randn(2, 3, 4) * 3, torch.randn(3, 1))


def test_powers_agree_at_zero_and_below():
    exponents = [-2, -1, -0.5, 0, 0.5, 1, 1.5, 1.7, 2, 3, 7]
    functions = [lambda x, e=e: x**e for e in exponents]
    model = each(*functions, torch.rsqrt, torch.reciprocal, torch.log, torch.log1p, lambda x: 2**x)
    check(model, torch.tensor([-2.0, -1.0, -0.25, 0.0, 0.3, 1.0, 2.5]))


def test_log1p_keeps_tiny_values():
    check(torch.log1p, torch.linspace(-1e-6, 1e-6, 33))


def test_comparisons_and_selection_are_exact():
    model = each(
        *(torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne),
        lambda a, b: torch.where((a > 0) & ~(b < 1) | (a == b), a, b),
        lambda a, b: a.masked_fill(b >= 1, -math.inf),
        lambda a, b: (a == -math.inf).any(0),
    )
    values = torch.tensor([-math.inf, -3e38, -1.0, 0.0, 1e-20, 1.0, 1.0000001, 3e38, math.inf])
    check(model, *(grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij")), tolerance=0)


def test_where_hides_a_nan_or_keeps_it():
    model = each(
        lambda x: torch.where(x > 0, x.sqrt(), 0),
        lambda x: torch.where(x < 0, 1, x.sqrt()),
        lambda x: torch.where(x < 1, x.sqrt(), x),
        lambda x: x.masked_fill(x < 0, torch.nan),
    )
    check(model, torch.randn(3, 37))


def test_casts():
    model = each(lambda x, i: x.half().float(), lambda x, i: i / 255, lambda x, i: x.bool(), lambda x, i: x * (x > 0))
    check(model, torch.randn(9).relu(), torch.arange(250, 256, dtype=torch.uint8), tolerance=1e-7)
