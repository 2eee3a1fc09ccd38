"""A step function magnifies an error in the last bit, so what it reads is computed exactly or left outside."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import UNCHECKED, Model, check, each

CAST = "_to_dim_order_copy"


def prefixes(length):
    """Row i has i + 1 ones."""
    return torch.ones(64, length).tril()


def test_sums_and_means_over_a_dynamic_axis():
    model = each(
        lambda mask: mask.sum(-1).floor(),
        lambda mask: mask.mean(-1) == 1,
        lambda mask: (mask.mean(-1) * 3).ceil(),
        lambda mask: mask.sum() == mask.sum(0).sum(),
    )
    others = [(prefixes(n),) for n in (2, 41, 47, 55, 61)]
    check(model, prefixes(20), dynamic=[{1: Dim("n", max=64)}], others=others, tolerance=0)


def test_the_last_token_is_picked_by_a_step_outside_the_delegate():
    def last(mask, x):
        return x[mask.sum(-1).long() - 1]

    dynamic, x = [{1: Dim("n", max=64)}, None], torch.randn(64)
    others = [(prefixes(n), x) for n in range(2, 65)]
    check(last, prefixes(20), x, dynamic=dynamic, others=others, outside=None, tolerance=0)


@pytest.mark.parametrize("size", [7, 41])
def test_averages_of_ones_are_one(size):
    functions = [
        lambda x: x.mean((2, 3)),
        lambda x: F.avg_pool2d(x, (1, size)),
        lambda x: F.avg_pool2d(x, 7, 3, 3, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, (1, size), divisor_override=size),
        lambda x: F.avg_pool2d(x, 7, 1, 3) * 49,
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
        lambda x: F.adaptive_avg_pool2d(x, (1, 1)),
        lambda x: F.avg_pool3d(x[None], (2, 7, 7)),
    ]
    check(lambda x: [f(x).floor() for f in functions], torch.ones(1, 2, 14, size), tolerance=0)


def test_a_factor_stays_out_of_a_product():
    layer = nn.Linear(41, 3, bias=False)
    nn.init.ones_(layer.weight)

    def model(m, a, b):
        results = (
            a @ b / 41,
            m.layer(a) / 41,
            m.layer(a) * (1 / 41),
            a * 0.1 * 10,
            F.hardsigmoid(a * 3),
            m.layer(a / 41 * 41),
        )
        return [y.floor() for y in results]

    check(Model(model, layer=layer), torch.ones(2, 41), torch.ones(41, 3), tolerance=0)


@pytest.mark.parametrize(
    ("function", "x", "outside"),
    [
        (lambda x: x.log2().floor(), 2.0 ** torch.arange(-20.0, 21), ["log2"]),
        (lambda x: (x.log10() + 1).ceil(), 10.0 ** torch.arange(9.0), ["log10"]),
        (lambda x: x.sqrt().floor(), torch.arange(1000.0) ** 2, ["sqrt"]),
        (lambda x: (2**x * 3).long(), torch.arange(20.0), [CAST, "pow"]),
        (lambda x: x.rsqrt() >= 0.125, torch.arange(60.0, 70), ["rsqrt"]),
        (
            lambda x: (x[:, 0] / x.norm(dim=1)).acos(),
            F.pad(torch.linspace(-3, 3, 64)[:, None], (0, 2)),
            ["acos", "pow"],
        ),
        (lambda x: (1 - (x / x.square().sqrt()).square()).sqrt(), torch.linspace(1, 3, 64), ["sqrt"]),
    ],
)
def test_what_xnnpack_approximates_is_declined(function, x, outside):
    lowered = check(function, x, outside=outside, delegates=None, tolerance=1e-7)
    assert any("last bit" in refusal.reason for refusal in lowered.report)


def test_ties_survive_a_mean():
    votes = torch.stack([(torch.randperm(41) < 20).float() for _ in range(50)])
    check(lambda x: x.mean(-1).argmax(), votes, outside=None)


def test_nothing_is_declined_behind_learned_weights():
    model = Model(lambda m, x: (m.layer(x).sigmoid() > 0.5, m.layer(x).norm(dim=1).floor()), layer=nn.Linear(8, 8))
    check(model, torch.randn(4, 8))


def test_a_float64_constant_is_compared_in_float64():
    bounds = torch.tensor([0.1, 0.7, 0.5, 1e300], dtype=torch.float64)
    comparisons = torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne
    check(
        lambda x: [f(*pair) for f in comparisons for pair in ((x, bounds), (bounds, x))],
        torch.tensor([0.1, 0.7, 0.5, 3e38]),
    )


def test_padding_takes_the_tensors_type():
    check(lambda x: F.pad(x > 0, (1, 1), value=2).float() * 2, torch.randn(3, 4), tolerance=0)


def test_a_step_inside_a_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y.floor(), lambda y: y.ceil(), (x.mean(-1),))

    check(model, torch.ones(3, 41), outside=None, delegates=None, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_whatever_is_declined_has_a_kernel(dtype):
    functions = (
        torch.expm1,
        torch.log1p,
        torch.tanh,
        torch.sigmoid,
        torch.cos,
        torch.var,
        lambda x: torch.var_mean(x)[0],
    )
    model = each(*functions, lambda x: x.softmax(0), lambda x: x.log_softmax(0))
    x, options = torch.tensor([0, 0, 3], dtype=dtype), {"outside": None, "delegates": None, "config": UNCHECKED}
    check(lambda x: [y.floor() for y in model(x)], x, **options)
