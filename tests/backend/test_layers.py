import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, assert_matches, check, each, export, load_stock, lower, with_statistics

FLOWS = ["transform", "to_backend"]


def side_by_side(*layers):
    return with_statistics(Model(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers)))


def test_convolution_1d():
    layers = side_by_side(
        nn.Conv1d(4, 6, 3, 2, 1),
        nn.Conv1d(4, 4, 4, padding="same", groups=4),
        nn.Conv1d(4, 4, 31, padding=15, groups=4),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, 1),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 1)),
    )
    check(layers, torch.randn(2, 4, 40))


def test_convolution_2d():
    layers = side_by_side(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), bias=False),
        nn.Conv2d(4, 6, 3, groups=2),
        nn.Conv2d(4, 8, 3, padding=1, groups=4),
        nn.Conv2d(4, 3, (4, 2), padding="same"),
        nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 3, 1, 2, 1),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        nn.ConvTranspose2d(4, 2, 3, 1, 0, 1, dilation=2),
        nn.ConvTranspose2d(4, 4, 2, 3, groups=4),
    )
    check(layers, torch.randn(2, 4, 7, 9))


def test_convolution_3d():
    layers = side_by_side(
        nn.Sequential(nn.Conv3d(4, 3, 3, padding=1), nn.BatchNorm3d(3)),
        nn.Conv3d(4, 6, (2, 1, 3), (2, 1, 2), (1, 0, 0), (2, 1, 1), groups=2),
        nn.Conv3d(4, 4, 3, groups=4),
        nn.ConvTranspose3d(4, 2, 3, 2, 1, 1, groups=2),
        nn.ConvTranspose3d(4, 2, 1, 3),
    )
    check(layers, torch.randn(2, 4, 5, 6, 7))


def test_filter_computed_at_run_time_is_declined():
    model = Model(lambda x, w: F.conv2d(x.relu(), w))
    lowered = check(model, torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 2), outside=["convolution"])
    assert "filter" in lowered.report[0].reason


@pytest.mark.parametrize("flow", FLOWS)
def test_products(flow):
    weight, bias = torch.randn(6, 4), torch.randn(4)
    model = each(
        lambda a, b: torch.addmm(bias, a[0, 0], weight, beta=0.5, alpha=2),
        lambda a, b: torch.addmm(b[0, :5, :4] * torch.nan, a[0, 0], weight, beta=0),
        lambda a, b: F.linear(a, b[0].T, b[1, 0]),
        lambda a, b: a @ b,
        lambda a, b: a @ b[0, :, 0],
        lambda a, b: weight.T @ b,
        lambda a, b: b.permute(1, 2, 0)[:, :3] @ b.permute(1, 2, 0)[:, :3],
        lambda a, b: torch.einsum("bhik,hkj->bij", a, b),
    )
    check(model, torch.randn(2, 3, 5, 6), torch.randn(3, 6, 7), flow=flow)


def test_batch_norm_folds_only_on_its_own_axis():
    layers = side_by_side(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, affine=False)),
        nn.BatchNorm1d(4),
    )
    check(layers, torch.randn(2, 4, 4))


@pytest.mark.parametrize("flow", FLOWS)
def test_norms_and_reductions(flow):
    layers = side_by_side(
        *(nn.LayerNorm(96), nn.LayerNorm((5, 96), bias=False), nn.RMSNorm(96)),
        *(nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, affine=True), nn.Softmax(1), nn.LogSoftmax(2)),
        Model(each(F.normalize, torch.std, torch.max, torch.min, torch.sum)),
        Model(each(lambda x: x.var((0, 3), correction=0), lambda x: x.amax((1, 3)), lambda x: x.min(2).values)),
    )
    for parameter in layers.parameters():
        parameter.data.normal_()
    check(layers, torch.randn(2, 6, 5, 96) + 0.2, flow=flow)


def test_norms_stay_accurate_when_the_mean_is_large():
    model = each(lambda x: F.layer_norm(x, (100,)), lambda x: F.group_norm(x, 2), F.instance_norm, lambda x: x.var(-1))
    x = torch.randn(1, 4, 64, 100) + 10_000
    results = load_stock(lower(export(model, [x])).pte)(x)
    assert_matches(results, [exact.float() for exact in model(x.double())])


def test_sums_of_whole_numbers_are_exact():
    check(each(lambda x: x.sum(1), lambda x: x.sum(0), torch.sum), torch.randint(0, 9, (7, 49)).float(), tolerance=0)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    check(layer(5, 6, bidirectional=True).eval(), torch.randn(3, 2, 5))


def test_plain_cnn_has_transposes_only_at_its_boundary():
    body = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.SiLU()
    )
    model = with_statistics(Model(lambda m, x: m.head(m.body(x).flatten(1)), body=body, head=nn.Linear(72, 5)))
    assert check(model, torch.randn(1, 3, 12, 12)).ops["StaticTranspose"] == 1


def test_channels_last_costs_no_transpose():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).to(memory_format=torch.channels_last)
    lowered = check(model, torch.randn(2, 3, 9, 8).contiguous(memory_format=torch.channels_last))
    assert lowered.ops == {"Conv2d": 2}
