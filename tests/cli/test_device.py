"""With a script for a runner. `make test-arm` has one that executes the files."""

from pathlib import Path

import numpy as np
import pytest

from tests.cli.phone import Phone
from xnnlower.stock.device import Device
from xnnlower.support.errors import ToolError

PTE = (Path(__file__).parents[1] / "end_to_end/stored/float_cnn.pte").read_bytes()
IMAGE = np.load(Path(__file__).parents[1] / "end_to_end/stored/float_cnn.npz")["input"]


@pytest.fixture
def phone(tmp_path, monkeypatch):
    return Phone(tmp_path / "phone", monkeypatch)


def timed(phone, script, **options):
    phone.runner.write_text(f"#!/bin/sh\ncd {phone.home}\n{script}\n")
    with Device(phone.runner, **options) as device:
        return device.milliseconds({"a; touch injected": PTE, "b": PTE}, [IMAGE], threads=3, runs=8)


def test_files_take_turns_and_the_first_execution_does_not_count(phone):
    script = """echo "$@" >> calls; case $1 in *0.pte) ms=2;; *) ms=5;; esac
    for time in 900 $ms $ms; do echo "I 00:00 executorch:runner.cpp:1] Iteration 1 of 3: $time.000 ms" >&2; done"""
    assert timed(phone, script) == {"a; touch injected": 2, "b": 5}
    calls = (phone.home / "calls").read_text().splitlines()
    assert "".join(call.split()[0][-5] for call in calls) == "01100110"
    assert calls[0].endswith("--cpu_threads=3 --print_output=none --num_executions=3")
    assert phone.is_clean and not list(phone.home.rglob("injected"))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "echo 'E 00:00 executorch:method.cpp:8] Missing operator: x'; echo 'F 0] no'; exit 134",
            "status 134: Missing operator: x",
        ),
        ("true", "printed no times"),
        ("touch unplugged", "connection to the phone phone-1 was lost"),
    ],
)
def test_failure_is_named_and_leaves_nothing(phone, script, message):
    with pytest.raises(ToolError, match=message):
        timed(phone, script)
    assert phone.is_clean


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ([], [], "no phone is connected"),
        (["one\tdevice", "two\tdevice"], [], "several phones are connected (one, two)"),
        (["one\tdevice"], ["--serial", "two"], "no phone has the serial two"),
        (["one\tunauthorized"], [], "not ready (unauthorized)"),
    ],
)
def test_choice_of_phone(xnnlower, phone, devices, options, message):
    phone.list(*devices)
    assert message in xnnlower("bench", "model.pt2", "--device", phone.runner, *options).error


def test_options_that_need_another(xnnlower, phone):
    assert "needs --tune" in xnnlower("lower", "model.pt2", "-o", "out.pte", "--device", phone.runner).error
    assert "needs --device" in xnnlower("bench", "model.pt2", "--serial", "one").error
    assert "can't read absent" in xnnlower("bench", "model.pt2", "--device", "absent").error
