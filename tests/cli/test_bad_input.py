import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from tests.cli import models

pytestmark = pytest.mark.usefixtures("one_process")


def save_training(module, path):
    torch.export.save(torch.export.export(module.train(), (torch.randn(2, 4),)), path)


def cut_short(path):
    torch.export.save(models.difference(), path)
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "not a .pt2 file"),
        (lambda path: torch.save(nn.Linear(2, 2).state_dict(), path), "state dict"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "state dict"),
        (lambda path: torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(str(path)), "TorchScript"),
        (cut_short, "cut short"),
        (lambda path: save_training(nn.Dropout(), path), "training mode (aten.dropout"),
        (lambda path: save_training(nn.BatchNorm1d(4), path), "training mode (aten.batch_norm"),
    ],
)
def test_bad_model_file_keeps_the_old_output(xnnlower, tmp_path, save, cause):
    save(tmp_path / "model.pt2")
    (tmp_path / "out.pte").write_text("the last good one")
    assert cause in xnnlower("lower", "model.pt2", "-o", "out.pte").error
    assert (tmp_path / "out.pte").read_text() == "the last good one"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def build(): return nn.Dropout(), x", "the model is in training mode"),
        ("def build():\n m = nn.Sequential(nn.ReLU()).eval(); m[0].train(); return m, x", "submodule 0 is in training"),
        ("def build(): return nn.ReLU().eval()", "without inputs"),
        ("def build(): return nn.Linear(2, 2).state_dict()", "not a state dict"),
        ("def build(): pass", "not a NoneType"),
        ("def build(): return nn.ReLU().eval(), (x, x)", "torch.export failed"),
        ("def build(size): pass", "missing 1 required"),
        ("def other(): pass", "has no function build"),
        ("import a_missing_package", "No module named 'a_missing_package'"),
        ("def build(:", "SyntaxError"),
        ("raise SystemExit(0)", "exits as it runs"),
    ],
)
def test_bad_python_file(xnnlower, tmp_path, code, cause):
    (tmp_path / "model.py").write_text(f"import torch\nfrom torch import nn\nx = torch.ones(2, 4)\n{code}")
    assert cause in xnnlower("explain", "model.py:build").error


def test_files_of_the_other_kind(xnnlower, files):
    for command in ("inspect", "profile", "run"):
        assert "such as a .pt2" in xnnlower(command, files / "cnn.pt2").error
        assert "No such file" in xnnlower(command, "absent.pte").error
    assert "such as a .pt2" in xnnlower("verify", files / "cnn.pt2", files / "cnn.pt2").error
    assert "lowered already" in xnnlower("explain", files / "cnn.pte").error
    assert "does not take the model's inputs" in xnnlower("verify", files / "cnn.pt2", files / "difference.pte").error
    assert "not a .npz file" in xnnlower("run", files / "cnn.pte", files / "cnn.pt2").error
    assert "not a .npy or .npz file" in xnnlower("run", files / "cnn.pte", files / "cnn.pte").error


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"left": np.ones((7, 5)), "right": np.ones((7, 5))}, "input left must have the shape [1..6, "),
        ({"left": np.ones(4), "right": np.ones(4)}, "not [4]"),
        ({"left": np.ones((2, 4))}, "takes 2 input array(s) (left, right), and got 1"),
        ({"left": np.ones((2, 4)), "rihgt": np.ones((2, 4))}, "no input named rihgt"),
        ({"left": np.full((2, 4), 1e300), "right": np.ones((2, 4))}, "can't hold the float64 values"),
        ({"left": np.full((2, 4), "a"), "right": np.ones((2, 4))}, "must be float32, not <U1"),
        ({"left": {"a": 1}, "right": np.ones((2, 4))}, "holds Python objects"),
    ],
)
def test_bad_inputs(xnnlower, files, arrays, cause):
    np.savez("in.npz", **arrays)
    assert cause in xnnlower("run", files / "difference.pte", "in.npz").error
    assert cause in xnnlower("lower", files / "difference.pt2", "-o", "out.pte", "--inputs", "in.npz").error
    assert os.listdir() == ["in.npz"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("absent/out.pte", "No such file"),
        ("cnn.pt2/out.pte", "Not a directory"),
        (".", "a folder"),
        ("cnn.pt2", "input"),
    ],
)
def test_output_that_cannot_be_written_fails_before_the_work(xnnlower, files, output, cause):
    shutil.copy(files / "cnn.pt2", ".")
    outcome = xnnlower("lower", "cnn.pt2", "-o", output)
    assert cause in outcome.error and len(outcome.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["lower", "model.pt2"], "-o/--output"),
        (["profile", "model.pte", "--runs", "0"], "positive"),
        (["verify", "model.pt2", "--tolerance", "nan"], "not a number of 0 or more"),
        (["explain", "model.pt2", "--calibration", "data.npy"], "only by --quantize"),
    ],
)
def test_bad_options(xnnlower, arguments, cause):
    assert cause in xnnlower(*arguments).error
