import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each, with_statistics

FLOWS = ["transform", "to_backend"]


def check_at(model, shape, ranges, **options):
    """`ranges` gives each dynamic axis its bounds. Runs at both of them and between."""
    dynamic = [{axis: Dim(f"axis{axis}", min=low, max=high) for axis, (low, high) in ranges.items()}]
    picks = [min, max, lambda bounds: sum(bounds) // 2 + 1]
    others = [[pick(ranges[axis]) if axis in ranges else size for axis, size in enumerate(shape)] for pick in picks]
    return check(model, torch.randn(shape), dynamic=dynamic, others=[(torch.randn(s),) for s in others], **options)


@pytest.mark.parametrize("flow", FLOWS)
def test_batch(flow):
    def model(m, x):
        tokens = m.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([m.token.expand(x.shape[0], -1, -1), tokens], 1)
        return m.layer(tokens)[:, 0], m.head(x.flatten(1))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    parts = {"patches": nn.Conv2d(3, 8, 2, 2), "token": torch.randn(1, 1, 8), "layer": layer, "head": nn.Linear(48, 3)}
    check_at(Model(model, **parts), (3, 3, 4, 4), {0: (1, 9)}, flow=flow)


@pytest.mark.parametrize("flow", FLOWS)
def test_sequence_length(flow):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    check_at(Model(lambda m, x: m.layer(x), layer=layer), (1, 5, 8), {1: (2, 40)}, flow=flow)


def test_causal_attention_and_reductions_follow_the_length():
    model = each(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: x.mean(2, dtype=torch.float32),
        lambda x: x.sum(2) + x.amax(2) + x.var(2),
        lambda x: x.log_softmax(2),
        lambda x: torch.cat([x[:, :, 1:], x[:, :, :2], torch.ones_like(x)], 2),
    )
    check_at(model, (2, 3, 6, 4), {2: (3, 70)})


def test_height_and_width():
    body = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.Conv2d(8, 8, 7, padding=3, groups=8), nn.InstanceNorm2d(8), nn.ConvTranspose2d(8, 12, 2, 2)),
    )

    def model(m, x):
        y = m.body(x)
        # Among very few channels, some pixel has almost no spread, and the norm magnifies its input's rounding.
        normed = F.layer_norm(y.permute(0, 2, 3, 1), (12,))
        return (
            y * y.mean((2, 3), keepdim=True),
            normed,
            y.softmax(1),
            y.flatten(2),
            F.interpolate(y, (5, 6), mode="bilinear"),
        )

    check_at(with_statistics(Model(model, body=body)), (2, 3, 10, 12), {2: (8, 30), 3: (6, 21)})


def test_steps_and_whole_factors():
    ranges = {2: Dim.DYNAMIC(min=5, max=12), 3: Dim.DYNAMIC(min=7, max=15)}
    others = [(torch.randn(2, 3, 5, 15),), (torch.randn(2, 3, 12, 7),)]
    model = each(lambda x: x[..., ::2, 1::3], lambda x: F.max_pool2d(x, 2, ceil_mode=True))
    check(model, torch.randn(2, 3, 8, 9), dynamic=[ranges], others=others)
    check_at(Model(lambda x: F.interpolate(x, scale_factor=3)), (2, 3, 5), {2: (2, 40)})


@pytest.mark.parametrize("flow", FLOWS)
def test_batch_and_length_together(flow):
    model = Model(lambda m, x: m.norm(m.layer(x) + x).mean(1), layer=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    check_at(model, (3, 5, 8), {0: (1, 4), 1: (2, 9)}, flow=flow)
    rows = Model(
        lambda x: each(lambda y: y[1:, :2], lambda y: y.softmax(0), lambda y: y.sum(0), lambda y: y.T @ y)(
            x.flatten(0, 1)
        )
    )
    check_at(rows, (3, 5, 8), {0: (2, 4), 1: (2, 9)}, flow=flow)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x.flip(1), "flip"),
        (lambda x: x.view(x.shape[1], x.shape[0], 8), "view_copy"),
    ],
)
def test_only_the_inexpressible_node_is_declined(function, operator):
    model = Model(lambda x: function(x.sigmoid()).tanh())
    lowered = check_at(model, (3, 5, 8), {0: (2, 4), 1: (3, 9)}, outside=[operator], delegates=2)
    (refusal,) = lowered.report
    assert "axis 1" in refusal.reason


@pytest.mark.parametrize("example", [8, 60])
def test_a_wide_depthwise_filter_is_right_far_from_the_example(example):
    layers = [torch.nn.Conv1d(8, 8, 31, padding=15, groups=8), torch.nn.Conv1d(8, 8, 63, 2, 62, 2, groups=8)]
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=torch.nn.ModuleList(layers))
    others = [(torch.randn(1, 8, n),) for n in (1, 2, 7, 11, 60, 100)]
    check(model, torch.randn(1, 8, example), dynamic=[{2: Dim.AUTO(max=100)}], others=others)


@pytest.mark.parametrize("longest", [16_000, 480_000])
def test_wide_windows_that_round_up(longest):
    model = each(*(lambda x, pool=pool: pool(x, (1, 500), ceil_mode=True) for pool in (F.max_pool2d, F.avg_pool2d)))
    others = [(torch.randn(1, 2, 1, n),) for n in (1501, 2001, 2499, 15501)]
    check(model, torch.randn(1, 2, 1, 4000), dynamic=[{3: Dim.AUTO(min=1100, max=longest)}], others=others)


def test_pooling_at_length_one_which_torch_leaves_out_of_the_range():
    model = each(lambda x: F.max_pool2d(x, 2, 1, 1, 2), lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))
    others = [(torch.randn(1, 2, n, 6),) for n in (1, 2)]
    check(model, torch.randn(1, 2, 5, 6), dynamic=[{2: Dim.AUTO(min=1, max=9)}], others=others)


@pytest.mark.parametrize("split", [lambda x: x.chunk(3, 1), lambda x: x.split([1, 7], -1)])
def test_a_split_keeps_the_batch_dynamic(split):
    check(
        lambda x: split(x.tanh()),
        torch.randn(2, 8),
        dynamic=[{0: Dim("batch", max=5)}],
        others=[(torch.randn(n, 8),) for n in (1, 5)],
    )


def test_uninitialized_tensors_keep_their_dynamic_size():
    def filled(buffer, x):
        buffer[:, :2], buffer[:, 2:] = x[:, :2] * 2, x[:, 2:] + 1
        return buffer

    def model(x):
        return [filled(buffer, x) for buffer in (torch.empty_like(x), x.new_empty(x.shape), torch.empty(x.shape))]

    others = [(torch.randn(rows, 4),) for rows in (2, 9)]
    check(model, torch.randn(5, 4), dynamic=[{0: Dim("rows", max=9)}], others=others)
