import functools

import pytest
import torch
from torch.nn import functional as F

from tests.lowering import check, each

FLOWS = ["transform", "to_backend"]


def assigned(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[..., 1::3] = 7
    y[0, 2] = x[1, 0]
    return y


MOVES = [
    lambda x: x.permute(3, 0, 2, 1).reshape(4, -1),
    lambda x: x[:, :1].expand(3, -1, 4, -1, -1),
    lambda x: x.repeat(2, 1, 1, 3),
    lambda x: x[1, :, 1:-1, ::3],
    lambda x: x.narrow(2, -3, 2).unsqueeze(1),
    lambda x: torch.stack(x.unbind(1), -1),
    lambda x: x.split([1, 3], 1)[1] + x.chunk(4, 1)[2],
    lambda x: torch.cat([x] * 13, 2),
    lambda x: x.roll((1, -2), (2, 3)) + x.roll(5),
    lambda x: x.flip(1, 3),
    lambda x: x[:, [2, -1, 2]],
    lambda x: x[[0, 1], :, [4, 2]],
    lambda x: F.pixel_shuffle(x, 2),
    lambda x: F.pixel_unshuffle(x, 2),
    lambda x: F.channel_shuffle(x, 2)[:, 2:],
    lambda x: F.pad(x, (1, -1, -2, 0, 0, 1), value=-torch.inf),
    lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    lambda x: F.pad(x, (2, 1, 0, 3), "replicate"),
    lambda x: x.reshape(2, 2, 2, 2, 3, 2, 2, 2).permute(7, 5, 3, 1, 6, 4, 2, 0).flatten(),
    assigned,
]


@pytest.mark.parametrize("flow", FLOWS)
def test_data_movement(flow):
    check(each(*MOVES), torch.randn(2, 4, 6, 8), flow=flow, tolerance=0)


def test_data_movement_after_a_convolution():
    weight = torch.randn(4, 4, 3, 3)
    check(lambda x: each(*MOVES)(F.conv2d(x, weight, padding=1)), torch.randn(2, 4, 6, 8))


def test_long_reflection_padding_needs_few_slices():
    assert check(lambda x: F.pad(x, (3, 3), "reflect"), torch.randn(1, 2, 4000)).ops["StaticSlice"] <= 7


@pytest.mark.parametrize("flow", FLOWS)
def test_resizing(flow):
    targets = [{"scale_factor": 2}, {"scale_factor": 1.7}, {"scale_factor": (0.6, 1.1)}, {"size": (4, 13)}]
    modes = [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
    functions = [lambda x, t=target, m=mode: F.interpolate(x, **t, **m) for target in targets for mode in modes]
    check(each(*functions), torch.randn(2, 3, 5, 9), flow=flow)


def test_resizing_in_one_and_three_dimensions():
    model = each(
        lambda x: F.interpolate(x[0, 0], scale_factor=2.5, mode="linear"),
        lambda x: F.interpolate(x[0, 0], scale_factor=3),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
        lambda x: F.interpolate(x, size=(5, 2, 7)),
    )
    check(model, torch.randn(1, 2, 3, 4, 5))


def test_channels_last_inputs_and_outputs():
    model = each(
        lambda x: x.mean(1, keepdim=True),
        lambda x: x.softmax(-1),
        lambda x: x.contiguous() * 2,
        lambda x: x.flatten(1) + 1,
        lambda x: (x[:, :1] * 2).contiguous(memory_format=torch.channels_last),
    )
    check(model, torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))


def test_a_long_chain_of_concatenations():
    check(lambda x: functools.reduce(lambda y, _: torch.cat([y, x]), range(520), x), torch.randn(2))
