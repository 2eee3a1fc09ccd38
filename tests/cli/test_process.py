"""What shows only in a process of the command's own."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest


def command(*arguments, folder, python_options=()):
    line = [sys.executable, *python_options, "-m", "xnnlower", *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "cnn.pte"], ["run", "cnn.pte", "x.npy"]])
def test_starts_without_torch(files, tmp_path, arguments):
    (tmp_path / "cnn.pte").symlink_to(files / "cnn.pte")
    np.save(tmp_path / "x.npy", np.ones((2, 3, 8, 8), np.float32))
    log = command(*arguments, "--debug", folder=tmp_path, python_options=["-X", "importtime"]).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "xnnlower.cli.main" in imported and "torch" not in imported


@pytest.mark.parametrize("closed", [["stdout"], ["stdout", "stderr"]])
def test_reader_that_leaves_early_changes_nothing(files, tmp_path, closed):
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "xnnlower", "profile", files / "cnn.pte", "--trace", tmp_path / "trace.json"]
    finished = subprocess.run(line, **{"stderr": subprocess.PIPE} | dict.fromkeys(closed, writer), text=True)
    os.close(writer)
    assert finished.returncode == 0 and finished.stderr in (None, "Timing 10 runs\n")
    assert (tmp_path / "trace.json").exists()


def test_streams_hold_only_results_and_progress(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import ctypes, os, warnings, torch\n"
        "def build():\n"
        "    print('from Python'); warnings.warn('a warning'); os.write(2, b'native'); ctypes.CDLL(None).puts(b'C')\n"
        "    return torch.nn.Linear(4, 4).eval(), torch.ones(2, 4)\n"
    )
    finished = command("lower", "noisy:build", "-o", "out.pte", "--json", folder=tmp_path)
    assert json.loads(finished.stdout)["verification"]["passed"]
    assert finished.stderr.splitlines() == ["Loading the model", "Lowering", "Checking against eager"]
