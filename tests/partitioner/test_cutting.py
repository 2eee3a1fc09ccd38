"""Small models, with the size from which a model counts as large set to nothing."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.lowering import check, export, lower, quantized, with_statistics
from xnnlower.partitioner import cutting
from xnnlower.serialization.graph import Named


@pytest.fixture
def large(monkeypatch):
    return lambda: monkeypatch.setattr(cutting, "LARGE_MODEL", 0)


def weights_of(graph):
    return sum(value.constant.size for value in graph.values.values() if isinstance(value.constant, Named))


def test_transformer_is_cut_where_one_tensor_crosses(large):
    layers = (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(3))
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 5, 32)
    large()
    dynamic, others = [{1: Dim("length", min=2, max=9)}], [(torch.randn(1, 9, 32),)]
    lowered = check(model, x, dynamic=dynamic, others=others, delegates=9)
    sizes = list(map(weights_of, lowered.graphs))
    assert max(sizes) <= sum(sizes) / 5
    assert all(len(graph.outputs) == 1 for graph in lowered.graphs)


@pytest.mark.parametrize("scheme", [None, "static", "dynamic"])
def test_cuts_cost_no_node(large, scheme):
    blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32) if scheme is None else nn.Identity(), nn.ReLU()) for _ in range(7)]
    model, x = with_statistics(nn.Sequential(*(layer for block in blocks for layer in block))), torch.randn(4, 32)
    model = quantized(model, (x,), dynamic=scheme == "dynamic") if scheme else model
    whole = lower(export(model, (x,)))
    large()
    parts = check(model, x, delegates=7, tolerance=5e-2 if scheme else 1e-5)
    assert len(whole.graphs) == 1 and parts.ops == whole.ops
