"""Channel shuffles that only layers read become reordered filters."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check


def shuffled(x, groups):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def network(groups, ending):
    def forward(m, x):
        x = m.first(x)
        for branch in m.branches:
            passed, used = x.chunk(2, 1)
            x = shuffled(torch.cat([passed, branch(used).relu()], 1), groups)
        return m.last(x).mean((2, 3)), ending(m.depthwise(x).relu(), m).mean((2, 3))

    branches = nn.ModuleList(nn.Conv2d(108, 108, 1) for _ in range(3))
    depthwise = nn.Conv2d(216, 216, 3, 2, groups=216)
    last, narrow = nn.Conv2d(216, 8, 1), nn.Conv2d(216, 8, 1)
    return Model(forward, first=nn.Conv2d(3, 216, 3), branches=branches, depthwise=depthwise, last=last, narrow=narrow)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "tolerance": 1e-2}], ids=["fp32", "fp16"])
@pytest.mark.parametrize("groups", [2, 3])
def test_only_the_input_is_transposed(groups, options):
    sizes = {"dynamic": [{0: Dim("batch", max=3)}], "others": [(torch.randn(1, 3, 7, 6),)]}
    lowered = check(network(groups, lambda x, m: m.narrow(x)), torch.randn(2, 3, 7, 6), **sizes, **options)
    assert lowered.ops["StaticTranspose"] == 1


def test_shuffles_stay_for_a_reader_that_needs_their_order():
    lowered = check(network(2, lambda x, m: x.softmax(1)), torch.randn(1, 3, 7, 6))
    assert lowered.ops["StaticTranspose"] > 1


def test_scattered_channels_are_not_fetched_one_by_one():
    weight = torch.randn(8, 32)
    lowered = check(lambda x: F.linear(x.view(5, 32, 2).mT.flatten(1)[:, 8:40], weight), torch.randn(5, 64))
    assert lowered.ops["StaticSlice"] == 1
