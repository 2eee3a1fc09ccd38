"""Each weight is stored once, in the file that was asked for."""

import os

import numpy as np
import pytest
import torch
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from torch import nn
from torch.nn import functional

from xnnlower import tools

pytestmark = pytest.mark.usefixtures("one_process")

TOKENS = torch.tensor([[5, 9]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.hidden = nn.Embedding(2001, 64), nn.LayerNorm(64), nn.Linear(64, 64)
        nn.init.normal_(self.norm.weight)
        self.eval()

    def embed(self, tokens):
        return self.hidden(self.table(tokens))

    def score(self, x):
        return functional.linear(self.norm(x), self.table.weight) / 8

    def forward(self, tokens):
        return self.score(self.embed(tokens))


@pytest.mark.parametrize("apart", [False, True])
def test_tied_table_is_stored_once(tmp_path, apart):
    model = Tied()
    methods = {"embed": (model.embed, TOKENS), "score": (model.score, torch.randn(1, 2, 64))}
    report = tools.lower(methods if apart else (model, TOKENS), tmp_path / "m.pte")
    weights = sum(weight.nbytes for weight in model.parameters())
    assert report.bytes < 1.03 * weights
    assert 0.99 * weights < sum(each.bytes for each in tools.inspect(tmp_path / "m.pte").weights) < report.bytes


def test_weights_apart_in_every_command(xnnlower):
    torch.export.save(torch.export.export(Tied(), (TOKENS,)), "m.pt2")
    assert "Wrote w.ptd" in xnnlower("lower", "m.pt2", "-o", "m.pte", "--data", "w.ptd").stdout
    assert os.path.getsize("m.pte") < 8000 and os.path.getsize("w.ptd") < 1.05 * 2065 * 64 * 4
    assert xnnlower("verify", "m.pt2", "m.pte", "--data", "w.ptd").status == 0
    np.save("in.npy", TOKENS)
    assert xnnlower("run", "m.pte", "--data", "w.ptd", "in.npy").status == 0
    np.testing.assert_allclose(np.load("outputs.npz")["output_0"], Tied()(TOKENS).detach(), atol=1e-4)
    assert xnnlower("profile", "m.pte", "--data", "w.ptd", "--runs", 1).status == 0
    for command in (["verify", "m.pt2", "m.pte"], ["run", "m.pte", "in.npy"], ["profile", "m.pte"]):
        assert "--data" in xnnlower(*command).error
    assert "lacks, and a .ptd file must give" in xnnlower("inspect", "m.pte").stdout
    alone, whole = tools.inspect("m.pte"), tools.inspect("m.pte", data="w.ptd")
    assert sum(each.bytes for each in alone.weights) < alone.bytes and not whole.missing_weights
    assert sum(each.bytes for each in whole.weights_apart) < os.path.getsize("w.ptd")
    assert "must end in .ptd" in xnnlower("lower", "m.pt2", "-o", "m.pte", "--data", "m.pt2").error


def tagged(tag_of):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64)).eval(),
        torch.randn(2, 128),
    )
    module = torch.export.export(model, (x,)).module()
    delegate_external_constants_pass_unlifted(module, lambda node: tag_of(node.target))
    return torch.export.export(module, (x,), strict=True)


@pytest.mark.parametrize(("quantize", "bytes_per_weight"), [(None, 4), ("dynamic", 1)])
def test_tags_are_kept(xnnlower, quantize, bytes_per_weight):
    program = tagged(lambda name: {"0": "base", "2": "adapter"}.get(name[0]))
    report = tools.lower(program, "m.pte", quantize=quantize)
    assert sorted(report.data) == ["adapter.ptd", "base.ptd"]
    for size in (*report.data.values(), 2 * report.bytes):
        assert 1 < size / (128 * 128 * bytes_per_weight) < 1.7
    assert tools.verify(program, "m.pte", data=list(report.data), quantize=quantize).passed
    with pytest.raises(tools.ToolError, match=r"not in base\.ptd"):
        tools.verify(program, "m.pte", data="base.ptd")


def test_a_tag_is_no_path(tmp_path):
    with pytest.raises(tools.ToolError, match="not a plain file name"):
        tools.lower(tagged(lambda name: "../weights"), tmp_path / "m.pte", check=False)
    assert not list(tmp_path.iterdir())
