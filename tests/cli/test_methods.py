import numpy as np
import pytest
import torch
from torch import nn

from xnnlower import tools

pytestmark = pytest.mark.usefixtures("one_process")


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)
        self.register_buffer("memory", torch.ones(1, 128))
        self.register_buffer("cache", torch.zeros(8, 128))

    def forward(self, x):
        return self.layer(x)

    def encode(self, source):
        self.memory.copy_(self(source))
        return source.sum()

    def decode(self, token, position):
        self.cache.index_copy_(0, position, self(token))
        return (token @ self.cache.T).softmax(-1) @ self.cache + self.memory


def translator():
    torch.manual_seed(0)
    model = Translator().eval()
    return {"encode": (model.encode, torch.randn(1, 128)), "decode": (model, (torch.randn(1, 128), torch.tensor([2])))}


def test_methods_share_weights_and_state(xnnlower):
    report = xnnlower("lower", f"{__name__}:translator", "-o", "out.pte", "--json").json
    calls = [(check["method"], check["call"]) for check in report["verification"]["checks"]]
    assert calls == [("encode", 0), ("decode", 0), *zip(["encode", "decode"] * 3, range(1, 7), strict=True)]
    assert report["bytes"] < 1.5 * 128 * 128 * 4 and "share the buffers memory," in report["notes"][0]
    (decode,) = tools.inspect("out.pte", method="decode").methods
    assert decode.operators_outside == {"aten::index_put_": 1}
    np.savez("in.npz", position=[0], unused=[1], token=np.ones((1, 128), np.float32))
    assert "Left out unused" in xnnlower("run", "out.pte", "in.npz", "--method", "decode").stderr
    assert "METHOD=FILE" in xnnlower("verify", f"{__name__}:translator", "--inputs", "in.npz").error
    assert xnnlower("verify", f"{__name__}:translator", "out.pte", "--inputs", "decode=in.npz").status == 0


class Counter(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.mul_(self.memory).add_(x).exp()


def test_file_that_is_right_only_on_its_first_call_fails(tmp_path):
    x = torch.randn(4)
    tools.lower((Counter(0.0).eval(), x), tmp_path / "forgetful.pte", check=False)
    report = tools.verify((Counter(0.5).eval(), x), tmp_path / "forgetful.pte")
    assert [bool(check.problem) for check in report.checks] == [False, False, True, True] and not report.passed


def test_cache_that_was_exported_with_gradients_on(tmp_path):
    model = Translator().eval()
    model.forward = lambda token, position: model.cache.index_copy_(0, position, model.layer(token)).sum(0)
    program = torch.export.export(model, (torch.randn(1, 128), torch.tensor([2])))
    assert tools.lower(program, tmp_path / "out.pte").verification.passed


def test_one_buffer_under_two_names_is_refused():
    counter, x = Counter(0.5).eval(), torch.randn(4)
    with pytest.raises(tools.ToolError, match=r"0\.total in other and total in one"):
        tools.explain({"one": (counter, x), "other": (nn.Sequential(counter).eval(), x)})
    with pytest.raises(tools.ToolError, match="no method third; it has one"):
        tools.explain({"one": (counter, x)}, method="third")
