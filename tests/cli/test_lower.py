import logging
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.cli import models
from xnnlower import tools

pytestmark = pytest.mark.usefixtures("one_process")


def test_pt2_with_keyword_inputs_and_dynamic_shapes_is_checked_at_several_sizes(xnnlower, files):
    outcome = xnnlower("lower", files / "difference.pt2", "-o", "modèle léger.pte", "--json")
    assert outcome.status == 0
    assert outcome.json["bytes"] == os.path.getsize("modèle léger.pte")
    assert [check["input_shapes"][0][0] for check in outcome.json["verification"]["checks"]] == [2, 1, 4, 6]
    assert outcome.stderr.splitlines() == ["Loading the model", "Lowering", "Checking against eager"]
    assert os.listdir() == ["modèle léger.pte"]


def test_python_file_may_import_its_neighbours_and_take_its_inputs_from_a_file(xnnlower, tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    (folder / "neighbouring_widths.py").write_text("WIDTH = 5")
    (folder / "torch_model.py").write_text(
        "import torch, neighbouring_widths\ndef build(): return torch.nn.Linear(neighbouring_widths.WIDTH, 2).eval()"
    )
    np.save("x.npy", np.ones((3, 5)))
    outcome = xnnlower("lower", f"{folder}/torch_model.py:build", "-o", "out.pte", "--inputs", "x.npy")
    assert outcome.stdout.startswith("Wrote out.pte") and "Matches eager" in outcome.stdout
    assert "from float64 to float32" in outcome.stderr


def test_file_that_would_not_load_is_not_written(xnnlower, tmp_path):
    (tmp_path / "out.pte").write_text("the last good one")
    outcome = xnnlower("lower", "tests.cli.models:unloadable", "-o", "out.pte")
    assert outcome.status == 1
    assert "no kernel for aten::median.dim_values" in outcome.stderr
    assert (tmp_path / "out.pte").read_text() == "the last good one"


def test_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.pte").write_text("the last good one")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(tools.ToolError, match="No space left"):
        tools.lower(models.gated(), tmp_path / "out.pte", check=False)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.pte", "the last good one")]


def test_one_tensor_given_for_two_inputs_stays_two_inputs(tmp_path):
    module, x = models.Difference().eval(), torch.randn(4, 2).T
    tools.lower((module, (x, 1), {"right": x}), tmp_path / "out.pte")
    other = torch.randn(2, 4)
    result = tools.run(tmp_path / "out.pte", [x, other]).arrays["output_0"]
    np.testing.assert_allclose(result, module(x, 1, right=other).detach(), atol=1e-5)


def test_program_with_one_example_for_two_inputs_is_refused(xnnlower):
    x = torch.randn(2, 4)
    torch.export.save(torch.export.export(models.Difference(), (x, 1), {"right": x}), "merged.pt2")
    assert "a separate tensor for each" in xnnlower("lower", "merged.pt2", "-o", "out.pte").error


def test_program_exported_with_a_transposed_example_runs(tmp_path):
    program = torch.export.export(nn.Linear(4, 3), (torch.randn(4, 2).T,))
    assert tools.lower(program, tmp_path / "out.pte").verification.passed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gets_its_own_tolerance(tmp_path, dtype):
    report = tools.lower((nn.Linear(4, 4).to(dtype).eval(), torch.randn(2, 4, dtype=dtype)), tmp_path / "out.pte")
    assert report.verification.passed and report.verification.tolerance > 1e-3


def test_channels_last_example_runs_on_ordinary_arrays(tmp_path):
    module, (x,) = models.cnn()
    tools.lower((module, x.contiguous(memory_format=torch.channels_last)), tmp_path / "out.pte")
    result = tools.run(tmp_path / "out.pte", x.numpy()).arrays["output_0"]
    np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)


def test_axis_without_a_bound_gets_a_note(tmp_path):
    program = torch.export.export(nn.Linear(4, 4), (torch.randn(5, 4),), dynamic_shapes=({0: Dim.AUTO},))
    report = tools.lower(program, tmp_path / "out.pte")
    assert "no upper bound" in report.notes[0]
    assert max(check.input_shapes[0][0] for check in report.verification.checks) == 5


def test_size_of_1_is_checked_in_a_program_that_was_never_saved():
    assert 1 in [check.input_shapes[0][0] for check in tools.verify(models.difference()).checks]


@pytest.mark.parametrize("build", [models.cnn, lambda: (models.Stateful().eval(), (torch.randn(2, 4),))])
@pytest.mark.parametrize("quantize", [None, "static"])
def test_callers_program_and_logging_are_left_alone(tmp_path, build, quantize):
    module, inputs = build()
    program = torch.export.export(module, inputs)

    def state():
        tensors = {**program.state_dict, **module.state_dict(), "input": program.example_inputs[0][0]}
        logger = logging.getLogger()
        return str(program), {name: x.tolist() for name, x in tensors.items()}, logger.level, list(logger.handlers)

    before = state()
    assert tools.lower(program, tmp_path / "out.pte", quantize=quantize).verification.passed
    assert state() == before


def test_tuning_gives_a_checked_file(xnnlower, files, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    outcome = xnnlower("lower", files / "cnn.pt2", "-o", "out.pte", "--tune")
    assert "Lowering and tuning" in outcome.stderr and "Matches eager" in outcome.stdout
