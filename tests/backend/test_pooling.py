import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each

FLOWS = ["transform", "to_backend"]


def negative(*shape):
    """Shows padding that is zero where it must be -inf."""
    return torch.randn(shape) - 3


@pytest.mark.parametrize("flow", FLOWS)
def test_spellings(flow):
    model = each(
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_pool2d(x, [3], [2], [1], [1]),
        lambda x: F.avg_pool2d(x, [3]),
        lambda x: F.avg_pool2d(x, 3, [], 1, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 2, [], 1),
        lambda x: torch.ops.aten.max_pool2d_with_indices(x, [3, 3], [], [1, 1])[0],
        lambda x: F.max_pool1d(x[0], 3, None, 1),
        lambda x: F.avg_pool1d(x[0, 0], 4, 3, 2, True),
        lambda x: F.max_pool2d(x[0], (1, 3), (4, 1)),
        lambda x: F.max_pool3d(x, (2, 3, 2), 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 1) + F.avg_pool2d(x, 1),
        lambda x: F.avg_pool2d(x, 1, 3),
    )
    check(model, negative(2, 3, 9, 8), flow=flow)


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    model = nn.AvgPool2d(2, 2, 1, True)
    x = negative(1, 2, 17, 17)
    assert model(x).shape[-2:] == (9, 9)
    check(model, x)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_every_small_average_window(ceil_mode):
    # Includes the region that XNNPACK's own average pooling gets wrong, such as kernel 6, stride 2, padding 3.
    windows = itertools.product([2, 3, 6], [1, 2, 3], [0, 1, 3], [(True, None), (False, None), (True, 5), (False, 9)])
    functions = [
        lambda x, k=k, s=s, p=p, rest=rest: F.avg_pool2d(x, k, s, p, ceil_mode, *rest)
        for k, s, p, rest in windows
        if 2 * p <= k <= 4 + 2 * p
    ]
    check(each(*functions), negative(1, 3, 4, 7))


def test_dilated_windows():
    model = each(
        lambda x: F.max_pool2d(x, 3, 1, 1, 2),
        lambda x: F.max_pool2d(x, 2, 3, 1, 3, True),
        lambda x: F.max_pool2d(x[:, :, :1], 2, 1, 1, 2),  # Meets only padding.
    )
    check(model, negative(1, 2, 7, 8))


@pytest.mark.parametrize("flow", FLOWS)
def test_adaptive(flow):
    sizes = {1: [1, 3, 9], 2: [1, (2, 4), (5, 3), (None, 2), (7, 11)], 3: [1, (2, 3, 5)]}
    functions = [
        lambda x, name=f"adaptive_{kind}_pool{count}d", size=size, count=count: getattr(F, name)(
            x[0] if count == 1 else x, size
        )
        for kind in ("max", "avg")
        for count in sizes
        for size in sizes[count]
    ]
    check(each(*functions), negative(2, 3, 6, 8), flow=flow)


def test_indices_among_nan_are_declined_and_still_run():
    model = Model(lambda x: F.max_pool2d(x.sqrt(), 2, return_indices=True))
    (refusal,) = check(model, torch.rand(1, 2, 4, 4), outside=["max_pool2d_with_indices"], runtime="1.5").report
    assert "indices are used" in refusal.reason


def test_dynamic_height_and_width():
    model = each(
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.avg_pool2d(x, 6, 2, 3, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, 1),
    )
    dynamic = [{2: Dim.DYNAMIC(min=6, max=20), 3: Dim.DYNAMIC(min=6, max=20)}]
    others = [(negative(1, 3, h, w),) for h, w in [(6, 20), (20, 6), (11, 13)]]
    check(model, negative(1, 3, 8, 10), dynamic=dynamic, others=others)


def test_mean_on_any_axes():
    subsets = [axes for count in range(1, 5) for axes in itertools.combinations(range(4), count)]
    functions = [lambda x, axes=axes: x.mean(axes, keepdim=len(axes) % 2 == 0) for axes in subsets]
    check(each(*functions, torch.mean, lambda x: x.mean(-1)), torch.randn(2, 3, 5, 96))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.bool, torch.float16])
def test_mean_casts_before_it_reduces(dtype):
    x = torch.randint(0, 120, (3, 40)).to(dtype)
    check(each(lambda x: x.mean(1, dtype=torch.float32), lambda x: x.mean(dtype=torch.float16)), x, tolerance=1e-3)


def test_mean_of_int64_is_right():
    model = each(lambda x: x.mean(1, dtype=torch.float32) * 2, lambda x: x.mean(dtype=torch.float16) * 2)
    check(model, torch.randint(0, 2000, (3, 400)), outside=["mean"], tolerance=1e-3)


@pytest.mark.parametrize(("shape", "axes"), [((2, 500_009), [1]), ((2, 700, 700, 3), [1, 2])])
def test_very_long_reductions_stay_accurate(shape, axes):
    model = Model(lambda x: (x.mean(axes), x.var(axes), x.sum(axes)))
    dynamic = [{0: torch.export.Dim("batch", max=3)}]
    check(model, torch.rand(shape) + 3, dynamic=dynamic, others=[(torch.rand(1, *shape[1:]),)])


@pytest.mark.parametrize(("batch", "axes"), [(1, ()), (1, (2,)), (1, (2, 3)), (2, (2, 3))])
def test_the_mean_of_a_large_even_image_stays_accurate(batch, axes):
    """Equal terms all round the same way, so the error of one long sum does not average out."""
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.AdaptiveAvgPool2d(1))
    dynamic = [{axis: Dim(f"side{axis}", max=200) for axis in axes}]
    others = [(torch.randn(batch, 3, 7, 9 if 3 in axes else 160),)] if axes else []
    check(model, torch.ones(batch, 3, 120, 160), dynamic=dynamic, others=others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_statistics_of_a_long_recording_stay_accurate(dtype):
    def recording(length):
        return torch.cat([torch.randn(1, length // 9, 16), torch.full((1, length - length // 9, 16), 0.3)], 1).to(dtype)

    model = each(lambda x: x.mean(1), lambda x: x[..., 0].mean(), lambda x: F.group_norm(x.mT, 16))
    dynamic, others = [{1: Dim("length", max=90_000)}], [(recording(length),) for length in (20, 26, 90_000)]
    check(model, recording(5000), dynamic=dynamic, others=others, tolerance=2e-5 if dtype == torch.float32 else 2e-3)
