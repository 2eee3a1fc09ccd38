"""The commands that use the emulator, and those that use a phone, which here is the emulator behind a stand-in adb."""

import json
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.cli import models
from tests.cli.phone import Phone
from xnnlower import tools
from xnnlower.cli.main import main
from xnnlower.stock import emulator


@pytest.fixture
def phone(tmp_path, monkeypatch):
    phone = Phone(tmp_path / "phone", monkeypatch)
    runner = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("executor_runner.py"))])
    phone.runner.write_text(f'#!/bin/sh\nexec {runner} "$@"\n')
    return phone


@pytest.fixture
def tuning_cache(tmp_path, monkeypatch):
    """Only the partitioner's default moves, so that the emulator stays built."""
    monkeypatch.setattr(
        "xnnlower.partitioner.partitioner.platformdirs", types.SimpleNamespace(user_cache_path=lambda name: tmp_path)
    )
    return tmp_path / "tuning.json"


def test_verify_runs_every_size_on_both_cpus():
    report = tools.verify(models.difference(), target="armv8")
    assert report.passed and [check.emulated for check in report.checks] == [""] * 4 + ["cortex-a53"] * 4


def test_verify_finds_what_only_arms_float16_sums_lose():
    layer = nn.Linear(512, 16, bias=False).half().eval()
    layer.weight.data[:] = torch.tensor([200.0, -200.0]).repeat_interleave(256)  # The sum overflows halfway.
    layer.weight.data[:, 0] = 100
    report = tools.verify((layer, torch.full((4, 512), 2.0).half()), target="armv8.2")
    assert [(check.emulated, bool(check.problem)) for check in report.checks] == [("", False), ("cortex-a76", True)]
    assert report.divergence.op == "aten.linear.default"


def test_verify_without_the_emulator_says_so(monkeypatch):
    monkeypatch.setattr(emulator, "QEMU", "no-such-qemu")
    report = tools.verify(models.cnn(), target="armv8.2")
    assert report.passed and "lacks no-such-qemu" in report.notes[0]


def test_bench_counts_instructions_and_says_that_they_are_no_time(capfd):
    assert main(["bench", "tests.cli.models:cnn", "--target", "armv8.2", "--runs", "1"]) == 0
    printed = capfd.readouterr()
    assert "Instructions" in printed.out and "emulated cortex-a76" in printed.out and "is not a time" in printed.err


def test_counts_repeat_and_grow_with_the_work(tmp_path):
    layer, runner, counts = nn.Linear(256, 256).eval(), emulator.emulator("cortex-a76"), []
    for rows in (60, 120):
        x = torch.randn(rows, 256)
        tools.lower((layer, x), tmp_path / "out.pte", check=False)
        _, second, third = runner.calls(tmp_path / "out.pte", [[x.numpy()]] * 3).instructions
        assert second == third >= rows * 256 * 256 / 4  # One instruction makes four products.
        counts.append(second)
    assert counts[1] / counts[0] == pytest.approx(2, rel=0.02)


def test_bench_on_the_phone(phone):
    report = tools.bench(models.cnn(), device=phone.runner, runs=2)
    assert [entry.name for entry in report.contestants] == ["xnnlower", "stock"]
    assert all(entry.milliseconds > 0 for entry in report.contestants)
    assert report.device.startswith("Test") and phone.is_clean


def convolution():
    return nn.Conv2d(16, 16, 3, padding=1).eval(), torch.randn(1, 16, 12, 12)


def test_tuning_on_the_phone_has_a_section_of_its_own(phone, tuning_cache, tmp_path):
    report = tools.lower(convolution(), tmp_path / "out.pte", target="armv8.2", tune=True, device=phone.runner)
    ((machine, layers),) = json.loads(tuning_cache.read_text())["machines"].items()
    assert report.verification.passed and phone.is_clean
    assert machine.startswith("Test") and all(len(timings) > 1 for timings in layers.values())


@pytest.mark.filterwarnings("ignore::xnnlower.InternalErrorWarning")
def test_phone_that_is_lost_in_tuning_writes_nothing(phone, tuning_cache, tmp_path):
    phone.runner.write_text(f"#!/bin/sh\ntouch {phone.home}/unplugged\n")
    with pytest.raises(tools.ToolError, match="was lost"):
        tools.lower(convolution(), tmp_path / "out.pte", tune=True, device=phone.runner)
    assert phone.is_clean and not (tmp_path / "out.pte").exists() and not tuning_cache.exists()
