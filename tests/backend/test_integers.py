"""Integer work goes inside where its range proves it exact."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each


def frame(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def test_arithmetic_on_masks():
    model = each(
        lambda x: x * (1 - (x > 0).long()),
        lambda x: x / (x > 0).sum(1, keepdim=True).clamp(min=1),
        lambda x: ((x > 0).cumsum(1) * (x > 0) + 1).int(),
        lambda x: torch.where((x > 0).int().cumsum(0) >= 2, x, 0),
        lambda x: torch.maximum((x > 1).int() * 7, -(x < 0).int()).amax(0).to(torch.int8),
    )
    check(model, torch.randn(9, 41), tolerance=1e-6)


def test_bytes_move_and_are_read_as_numbers():
    model = each(
        lambda x: x.permute(2, 0, 1)[None].flip(1) / 255,
        lambda x: F.pad(x[1::2], (0, 0, 1, 1), value=114).contiguous(),
        lambda x: torch.cat([255 - x, x], 1) > 100,
        lambda x: x.int().sum(2, dtype=torch.int32) * 3 - 500,
    )
    check(model, frame(6, 7, 3), tolerance=1e-7)


def test_an_image_leaves_as_bytes():
    model = each(
        lambda x: (x.clamp(0, 1) * 255).round().to(torch.uint8),
        lambda x: (x * 100).clamp(-128, 127).to(torch.int8),
        lambda x: x.clamp(-3, 3).int(),
    )
    check(model, torch.cat([torch.randn(500), torch.arange(0.5, 255) / 255]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 200,
        lambda x: x.int() * 2**20 + 1,
        lambda x: x > 300,
        lambda x: torch.maximum(x, torch.tensor(30)),
        lambda x: (x.float() * 2).to(torch.int8),
    ],
)
def test_what_could_wrap_or_round_stays_outside(function):
    lowered = check(lambda x: (function(x), x.float().tanh()), frame(50) // 5, outside=None, delegates=None)
    assert lowered.outside


def test_positions_of_a_dynamic_length():
    def model(x):
        at = torch.arange(x.shape[0])
        return (x @ x.T).masked_fill(at[None] > at[:, None] + 1, -5.0), x + torch.arange(x.shape[0])[:, None] * 0.5

    others = [(torch.randn(n, 3),) for n in (2, 70)]
    check(model, torch.randn(5, 3), dynamic=[{0: Dim("length", max=70)}], others=others)


def test_what_prepares_a_lookup_stays_ahead_of_the_one_delegate():
    model = Model(
        lambda m, x, mask: m.table(mask.cumsum(0) * mask) + x.tanh() * mask[:, None], table=nn.Embedding(9, 4)
    )
    lowered = check(model, torch.randn(8, 4), torch.arange(8) < 5, outside=None, runtime="1.5")
    assert "aten.cumsum.default" in lowered.outside


def test_rounding_takes_ties_to_even():
    large = torch.tensor([2.0**22 + 0.5, 2.0**22 + 1.5, 2.0**23 + 1, 3e38, 1e-30, 0.49999997])
    check(torch.round, torch.cat([torch.arange(-4, 4, 0.25), large, -large]), tolerance=0)
