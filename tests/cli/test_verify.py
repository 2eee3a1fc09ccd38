import dataclasses
from importlib import metadata

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from tests.cli import models
from xnnlower import tools
from xnnlower.backend.operators.registry import CONFIGS, aten
from xnnlower.checking.comparing import Check, compare, rounding_noise
from xnnlower.serialization.pte import read_pte

pytestmark = pytest.mark.usefixtures("one_process")


@pytest.fixture
def sigmoid_lowered_as_negation(monkeypatch):
    wrong = dataclasses.replace(CONFIGS[aten.sigmoid.default], visitor=CONFIGS[aten.neg.default].visitor)
    monkeypatch.setitem(CONFIGS, aten.sigmoid.default, wrong)


def test_names_the_node_of_a_wrong_lowering(xnnlower, sigmoid_lowered_as_negation):
    outcome = xnnlower("verify", "tests.cli.models:gated")
    assert outcome.status == 1
    assert "The first node that diverges is sigmoid (aten.sigmoid.default)" in outcome.stdout
    assert "gate = torch.sigmoid(hidden)" in outcome.stdout


def test_wrong_quantized_lowering_is_located_and_not_written(tmp_path, sigmoid_lowered_as_negation):
    with pytest.raises(tools.CheckFailed) as failure:
        tools.lower(models.gated(), tmp_path / "out.pte", quantize="static")
    assert failure.value.report.divergence.op == "aten.sigmoid.default"
    assert list(tmp_path.iterdir()) == []


def test_error_within_quantization_noise_blames_no_node():
    report = tools.verify(models.gated(), quantize="dynamic", tolerance=0.0)
    assert not report.passed and report.divergence is None
    assert "rounding explains the difference" in report.notes[0]


def test_noisy_quantization_is_written_and_a_damaged_copy_is_refused(xnnlower, tmp_path):
    model = "tests.cli.models:sensitive"
    outcome = xnnlower("lower", model, "-o", "right.pte", "--quantize", "static")
    assert outcome.status == 0 and "Matches eager up to rounding" in outcome.stdout
    assert "a small fault would go unseen" in outcome.stderr

    right = (tmp_path / "right.pte").read_bytes()
    weights = next(bytes(data) for data in read_pte(right).named_data.values() if len(data) == 64 * 64)
    some_rows = 8 * 64
    (tmp_path / "wrong.pte").write_bytes(right.replace(weights, bytes(some_rows) + weights[some_rows:]))
    report = tools.verify(model, "wrong.pte", quantize="static")
    assert not report.passed and report.checks[0].noise is None
    assert "A fresh lowering of the model passes" in report.notes[-1]


@pytest.mark.parametrize(("noise", "tolerance", "passed"), [(0.3, None, True), (0.3, 0.25, False), (0.7, None, False)])
def test_noise_is_excused_only_by_default_and_below_the_signal(monkeypatch, noise, tolerance, passed):
    outcome = Check(((2, 4),), 0.4, "output 0 is off by 0.4", noise)
    monkeypatch.setattr("xnnlower.checking.verdict.check", lambda *arguments: outcome)
    report = tools.verify((nn.Linear(4, 4).eval(), torch.randn(2, 4)), quantize="static", tolerance=tolerance)
    assert (report.passed, report.divergence) == (passed, None)


def test_rounding_explains_only_outputs_as_close_to_float_as_eagers():
    exact, one, other, fault = np.random.default_rng(0).standard_normal((4, 1000))
    expected, right = exact + 0.3 * one, exact + 0.3 * other
    assert rounding_noise([right], [expected], [exact], 0.05) == pytest.approx(0.3, rel=0.1)
    for wrong in (right + 0.3 * fault, right + 0.3, 1.3 * right, right[::-1], 0 * right):
        assert rounding_noise([wrong], [expected], [exact], 0.05) is None
    # One output's noise does not excuse another's error, nor that of integers.
    assert rounding_noise([right, right], [expected, exact], [exact, exact], 0.05) is None
    assert rounding_noise([[1, 2]], [[1, 3]], [[1, 2]], 0.05) is None


def test_file_is_checked_against_its_model(xnnlower, files):
    outcome = xnnlower("verify", files / "difference.pt2", "--json", files / "difference.pte")
    assert outcome.status == 0 and outcome.json["passed"] and len(outcome.json["checks"]) == 4


def test_file_with_other_weights_blames_no_node(files):
    module, inputs = models.cnn()
    nn.init.ones_(module[-1].bias)
    report = tools.verify((module, inputs), files / "cnn.pte")
    assert not report.passed and report.divergence is None
    assert "other weights" in report.notes[0]


@pytest.mark.skipif(not metadata.version("executorch").startswith("1.5"), reason="1.6 runs this file")
def test_native_crash_is_reported(xnnlower, tmp_path):
    """The stock partitioner's PReLU reads a constant that the weight cache has freed."""
    program = torch.export.export(nn.Sequential(nn.Conv2d(3, 8, 3), nn.PReLU(8)).eval(), (torch.randn(1, 3, 8, 8),))
    stock = to_edge_transform_and_lower(program, partitioner=[StockPartitioner()]).to_executorch()
    (tmp_path / "stock.pte").write_bytes(stock.buffer)
    torch.export.save(program, tmp_path / "prelu.pt2")
    outcome = xnnlower("verify", "prelu.pt2", "stock.pte", "--json")
    assert outcome.status == 1
    problem = "ExecuTorch's runtime crashed (SIGSEGV)"
    (check,) = outcome.json["checks"]
    assert check.items() >= {"input_shapes": [[1, 3, 8, 8]], "error": None, "problem": problem, "noise": None}.items()
    assert "A fresh lowering of the model passes" in outcome.stderr


@pytest.mark.parametrize(
    ("result", "expected", "problem"),
    [
        ([1.0, float("nan"), float("-inf")], [1.0, float("nan"), float("-inf")], ""),
        ([float("nan"), 1.0], [1.0, 1.0], "NaN or infinity"),
        ([1.0, 1.0], [float("inf"), 1.0], "NaN or infinity"),
        ([100.0, 1.0], [100.0, 2.0], "off by 0.01"),
        ([1, 2], [1, 3], "off by 0.5"),
        ([[1.0]], [1.0], "float64[1, 1], and in eager float64[1]"),
    ],
)
def test_comparison(result, expected, problem):
    _, found = compare([result], [expected], 1e-4)
    assert problem in found and bool(found) == bool(problem)
