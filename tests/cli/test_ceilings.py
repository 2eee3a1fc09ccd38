import pytest
import torch
from torch import nn

from tests.cli import models
from xnnlower import tools

pytestmark = pytest.mark.usefixtures("one_process")


class Lopsided(nn.Module):
    """One huge channel leaves static int8 nothing of the others."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 8)
        self.first.weight.data[:, 0] = 0
        self.register_buffer("scale", torch.tensor([1e4] + [1.0] * 31))

    def forward(self, x):
        return self.second(self.first(x * self.scale))


def lopsided():
    torch.manual_seed(0)
    return Lopsided().eval(), torch.randn(16, 32)


@pytest.mark.parametrize("command", [["lower", "-o", "m.pte"], ["lower", "-o", "m.pte", "--no-check"], ["verify"]])
def test_ruin_by_quantizing_is_a_warning(xnnlower, command):
    outcome = xnnlower(command[0], f"{__name__}:lopsided", *command[1:], "--quantize", "static", "--json")
    (warning,) = outcome.json["warnings"]
    assert outcome.status == 0 and f"warning: {warning}" in outcome.stderr
    assert "--quantize auto" in warning and "first" in warning and "under 10 dB" in warning


def test_an_allowance_is_named_only_when_it_was_used(tmp_path):
    model, x = models.gated()
    assert tools.lower((model, x), tmp_path / "m.pte", tolerance=0.5).verification.allowances == []
    model.second.bias.data += 0.01
    report = tools.verify((model, x), tmp_path / "m.pte", tolerance=0.5)
    assert [(each.name, each.limit) for each in report.allowances] == [("tolerance", 0.5)]
    assert "Allowance used: tolerance" in report.notes[-1]
