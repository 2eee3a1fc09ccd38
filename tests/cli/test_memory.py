"""What the commands say of memory, of threads, and of quantizing that does not pay."""

import pytest
import torch
from torch import nn

from xnnlower import tools
from xnnlower.runtime import OperatorProfile
from xnnlower.tools import profiling

pytestmark = pytest.mark.usefixtures("one_process")
FRAME, WIDE = 3 * 128 * 128 * 4, 64 * 128 * 128 * 4


def frames():
    return nn.Sequential(nn.Conv2d(3, 64, 1), nn.Tanh(), nn.Conv2d(64, 3, 1)).eval(), torch.randn(1, 3, 128, 128)


def test_lower_and_inspect_give_the_peak(xnnlower):
    outcome = xnnlower("lower", f"{__name__}:frames", "-o", "whole.pte")
    (line,) = (line for line in outcome.stdout.splitlines() if line.startswith("Peak memory when it runs"))
    assert line in xnnlower("inspect", "whole.pte").stdout
    # The input, the output, the wide tensor, on which tanh runs in place, and a narrow one beside it.
    assert tools.inspect("whole.pte").memory.activations == pytest.approx(3 * FRAME + WIDE, abs=256)


def test_max_memory_is_kept_or_warned_of(xnnlower):
    outcome = xnnlower("lower", f"{__name__}:frames", "-o", "small.pte", "--max-memory", "1.5MB", "--json")
    assert sum(outcome.json["explanation"]["memory"].values()) <= 1.5e6 and not outcome.json["warnings"]
    outcome = xnnlower("lower", f"{__name__}:frames", "-o", "small.pte", "--max-memory", "0.1")
    assert outcome.status == 0 and "more than the 0.1 MB of --max-memory" in outcome.stderr
    assert "not a size" in xnnlower("lower", f"{__name__}:frames", "-o", "small.pte", "--max-memory", "lots").error


def test_profile_names_the_operators_that_do_not_scale(xnnlower, files, monkeypatch):
    def rows(pte, inputs, threads, *rest):
        times = {"Conv": 8 / threads, "Slice": 1.0, "Add": 2 / threads**0.25}
        return [OperatorProfile(name, ms, (), (), 0, 0.0, "op", "block", "") for name, ms in times.items()]

    assert tools.profile(files / "cnn.pte").unscaled == []
    report = tools.profile(files / "cnn.pte", threads=2)
    assert {row.name for row in report.unscaled} <= {row.name for row in report.operators}
    monkeypatch.setattr(profiling.runtime, "profile", rows)
    unscaled = tools.profile(files / "cnn.pte", threads=4).unscaled
    assert [(row.name, round(row.speedup, 2)) for row in unscaled] == [("Add", 1.41), ("Slice", 1.0)]
    assert "Operators that do not scale" in xnnlower("profile", files / "cnn.pte", "--threads", 4).stdout


def convolutions():
    return nn.Sequential(nn.Conv2d(96, 96, 3, padding=1), nn.ReLU(), nn.Conv2d(96, 8, 1)).eval(), torch.randn(
        1, 96, 28, 28
    )


@pytest.mark.parametrize(("target", "is_slower"), [("avx2", True), ("armv8.2", False)])
def test_a_quantized_file_that_is_slower_is_said_to_be(target, is_slower, tmp_path):
    notes = tools.lower(convolutions(), tmp_path / "out.pte", quantize="static", target=target, check=False).notes
    assert any("slower than in float32" in note and "--quantize auto" in note for note in notes) == is_slower


def test_so_is_one_that_is_larger(tmp_path):
    plan = {"version": 1, "target": "avx2", "refine": [], "holds_out": False, "calibration": {}}
    plan["methods"] = {"forward": {"0": "float32", "2": "dynamic"}}
    notes = tools.lower(convolutions(), tmp_path / "out.pte", plan=plan, target="avx2", check=False).notes
    assert any("larger than the float32 model" in note and "--prefer size" in note for note in notes)
