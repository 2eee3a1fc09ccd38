"""NaN and infinity that a model makes from finite inputs, and values near the end of float32's range."""

import math

import torch
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each


def operands(*shape):
    """Their quotient has NaN and both infinities."""
    return torch.randn(shape).round(), (torch.randn(shape) * 3).round() + 0.0


def of_quotient(*functions):
    return lambda a, b: [function(a / b) for function in functions]


def test_nan_is_found_and_replaced():
    model = of_quotient(
        torch.isnan,
        torch.isinf,
        torch.isfinite,
        torch.nan_to_num,
        lambda y: y.nan_to_num(1, 5, -5),
        lambda y: y.nansum(1),
    )
    check(model, *operands(9, 37), tolerance=1e-6)


def test_nan_compares_as_in_eager():
    comparisons = torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne
    functions = [lambda y, f=f, other=other: f(y, other) for f in comparisons for other in (0.5, math.inf)]
    functions += [lambda y, f=f: f(y, y.flip(0)) for f in comparisons]
    model = of_quotient(*functions, torch.sign, torch.Tensor.bool, lambda y: torch.where(y > 0, y, 2))
    check(model, *operands(9, 37), tolerance=0)


def test_nan_passes_through_elementwise_operators():
    model = of_quotient(
        *(torch.exp, torch.log, torch.log1p, torch.expm1, torch.sqrt, torch.rsqrt, torch.sin, torch.relu, F.softplus),
        *(lambda y: y.abs() ** 1.7, lambda y: 2**y, lambda y: 1**y),
        *(lambda y: torch.minimum(y, y.flip(0)), lambda y: torch.maximum(y, y.flip(0))),
    )
    check(model, *operands(9, 37))


def test_nan_passes_through_pooling():
    model = of_quotient(
        lambda y: F.max_pool2d(y, 3, 2, 1),
        lambda y: F.max_pool2d(y, 2, 1, 0, 2),
        lambda y: F.avg_pool2d(y.clamp(-9, 9), 2),
        lambda y: F.avg_pool2d(y.clamp(-9, 9), (1, 2), 1, (0, 1)),
        lambda y: F.conv2d(y.clamp(-9, 9), torch.ones(3, 1, 1, 5), groups=3),
        lambda y: y.amax(3),
        lambda y: y.amin(1),
        lambda y: y[..., ::2],
        lambda y: y.clamp(-9, 9).log_softmax(1),
    )
    dynamic = [{3: Dim.AUTO(min=5, max=20)}] * 2
    check(model, *operands(1, 3, 8, 9), dynamic=dynamic, others=[operands(1, 3, 8, 16)])


def test_a_fully_masked_row():
    def model(m, x, mask):
        weights = x.masked_fill(~mask, -math.inf).softmax(-1)
        return weights.nan_to_num(0), weights.masked_fill(~mask, 0), m.layer(weights).nan_to_num(0), weights

    mask = torch.ones(4, 4).tril(-1).bool()
    check(Model(model, layer=torch.nn.Linear(4, 4)), torch.randn(4, 4), mask)


def test_nan_from_outside_the_delegate():
    model = each(lambda x: x.acos().exp(), lambda x: x.acos() > 1, lambda x: x.acos().amax(1))
    check(model, torch.randn(9, 3), outside=["acos"])


def test_nan_constants():
    holes = torch.tensor([1, math.nan, 2])
    model = each(
        lambda x: x.masked_fill(x < 0, math.nan).nanmean(1), lambda x: x.maximum(holes), lambda x: (x * holes).exp()
    )
    check(model, torch.randn(9, 3), outside=None, delegates=None)


def test_a_model_that_looks_for_nan_may_get_it_as_input():
    check(lambda x: x.nan_to_num(7), torch.tensor([math.nan, math.inf, -math.inf, 1.0]), tolerance=0)


def test_squares_that_overflow():
    model = each(
        *(lambda x: F.rms_norm(x, (16,)), lambda x: F.normalize(x), lambda x: x.norm(dim=1), F.instance_norm),
        *(lambda x: x.square().log(), lambda x: x.square().rsqrt(), lambda x: F.cosine_similarity(x, -x)),
    )
    check(model, torch.randn(2, 4, 16) * 1e30, others=[(torch.randn(2, 4, 16),)])


def test_the_root_of_a_masked_distance():
    x, mask = torch.tensor([[0, 2.0, 1.8e19, 1e19]]), torch.tensor([[True, False, True, True]])
    check(lambda x, mask: x.square().masked_fill(~mask, math.inf).sqrt(), x, mask)


def test_huge_angles_give_no_nan():
    check(lambda x: x.sin().square() + x.cos().square(), torch.tensor([1e7, -1e10, 1e19, 1e30, -3e38]), tolerance=0.2)


def test_finite_models_pay_for_no_guard():
    lowered = check(lambda x: F.max_pool2d(F.layer_norm(x, (8,)), 2).exp() > x[..., :4, :4], torch.randn(1, 2, 8, 8))
    assert lowered.ops["AvgPooling2d"] == lowered.ops["Maximum"] == 0
    assert lowered.datatypes("Convert") == {"FP32"}


def test_a_scale_and_shift_spreads_nothing():
    scale, shift = torch.randn(8), torch.randn(8)
    model = of_quotient(
        lambda y: y * scale + shift, lambda y: F.avg_pool2d(y.nan_to_num(0, math.inf, 0), (1, 2), 1, (0, 1))
    )
    check(model, *operands(1, 3, 9, 8))


def test_a_scale_and_a_subtracted_shift_keep_infinities():
    scale, shift = torch.rand(2, 8) + 1
    x = torch.rand(1, 4, 4, 8)
    x[0, 1, 1] = 0
    check(lambda x: x.log() * scale - shift, x)
