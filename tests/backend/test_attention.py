import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, each

FLOWS = ["transform", "to_backend"]
attend = F.scaled_dot_product_attention


def heads(count=4, length=5):
    return torch.randn(2, count, length, 8)


@pytest.mark.parametrize("flow", FLOWS)
def test_every_form(flow):
    allowed = torch.rand(2, 1, 5, 7) > 0.4
    allowed[0, 0, 2] = False
    bias = torch.randn(2, 1, 5, 7).masked_fill(~allowed, -math.inf)
    bias[1, 0, 1, :3], bias[1, 0, 1, 3:] = torch.finfo().min, -math.inf
    model = each(
        lambda q, k, v, allowed, bias: attend(q, k, v),
        lambda q, k, v, allowed, bias: attend(q, k, v, allowed),
        lambda q, k, v, allowed, bias: attend(q, k, v, bias, scale=0.7),
        lambda q, k, v, allowed, bias: attend(q, k, v, is_causal=True),
        lambda q, k, v, allowed, bias: attend(q, k[:, :2], v[:, :2], allowed, enable_gqa=True),
        lambda q, k, v, allowed, bias: (q @ k.mT / 3).masked_fill(~allowed, -1e9).softmax(-1) @ v,
        lambda q, k, v, allowed, bias: (q @ k.mT + bias).softmax(-1).masked_fill(~allowed.any(-1, True), 0) @ v,
    )
    check(model, heads(), heads(length=7), heads(length=7), allowed, bias, flow=flow)


@pytest.mark.parametrize("flow", FLOWS)
def test_multihead_attention(flow):
    layer = nn.MultiheadAttention(16, 4, batch_first=True)
    model = Model(lambda m, x, padding: m.layer(x, x, x, key_padding_mask=padding), layer=layer)
    check(model, torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]]), flow=flow)


def test_a_mask_is_prepared_once():
    def layers(count):
        def model(x, mask):
            for _ in range(count):
                x = attend(x, x, x, mask)
            return x

        return check(model, heads(), torch.rand(5, 5) > 0.3).ops

    assert layers(3)["Ceiling"] == layers(1)["Ceiling"] == 1


def test_rotary_embeddings():
    def rotate(x):
        angles = torch.outer(torch.arange(5), 100 ** -torch.linspace(0, 1, 4))
        halves = x * angles.cos().repeat(1, 2) + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin().repeat(1, 2)
        even, odd = x[..., ::2], x[..., 1::2]
        pairs = torch.stack([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1)
        return halves, pairs.flatten(-2)

    check(rotate, heads())


def test_an_operand_with_a_batch_of_one_is_read_as_it_lies():
    lowered = check(lambda x, states: (x @ states.mT).softmax(-1) @ states, torch.randn(1, 6, 8), torch.randn(1, 50, 8))
    assert not lowered.ops["StaticReshape"]
