import dataclasses
import struct
from importlib import metadata

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from tests.cli import models
from tests.lowering import Model
from xnnlower import tools
from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.ir.layers import channel_scales
from xnnlower.backend.operators.registry import CONFIGS, aten
from xnnlower.backend.reading.calls import module_of
from xnnlower.judging.comparing import compare
from xnnlower.serialization.blob import read_blob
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


@pytest.mark.parametrize(("offset", "passes"), [(1, False), (1500, True)])
def test_a_small_error_is_allowed_only_where_rounding_moves_eager_as_far(monkeypatch, offset, passes):
    config = CONFIGS[aten.sigmoid.default]
    nudged = dataclasses.replace(config, visitor=lambda x: add(config.visitor(x), 2e-4))
    monkeypatch.setitem(CONFIGS, aten.sigmoid.default, nudged)
    report = tools.verify((Model(lambda x: (x + offset - offset).sigmoid()), torch.randn(500)))
    assert report.passed == any("magnifies" in note for note in report.notes) == passes


class Accumulating(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("offset", torch.zeros(()))
        self.later = offset

    def forward(self, x):
        result = (x + self.offset - self.offset).sigmoid() * self.offset.clamp(max=1)
        self.offset.fill_(self.later)
        return result


@pytest.mark.parametrize(("offset", "passes"), [(1, False), (1500, True)])
def test_so_is_one_in_a_later_call(monkeypatch, offset, passes):
    config = CONFIGS[aten.sigmoid.default]
    nudged = dataclasses.replace(config, visitor=lambda x: add(config.visitor(x), 2e-4))
    monkeypatch.setitem(CONFIGS, aten.sigmoid.default, nudged)
    report = tools.verify((Accumulating(offset).eval(), torch.randn(500)))
    assert not report.checks[0].problem
    assert report.passed == ([each.name for each in report.allowances] == ["magnified rounding"]) == passes


def test_wrong_quantized_lowering_is_located_and_not_written(tmp_path, sigmoid_lowered_as_negation):
    with pytest.raises(tools.CheckFailed) as failure:
        tools.lower(models.gated(), tmp_path / "out.pte", quantize="static")
    assert failure.value.report.divergence.op == "aten.sigmoid.default"
    assert list(tmp_path.iterdir()) == []


def test_error_within_quantization_noise_blames_no_node():
    report = tools.verify(models.gated(), quantize="dynamic", tolerance=0.0)
    assert not report.passed and report.divergence is None
    assert "rounding explains the difference" in report.notes[0]


def test_sensitive_model_passes_by_its_layers_and_a_copy_with_a_wrong_scale_does_not(xnnlower, tmp_path):
    model = "tests.cli.models:sensitive"
    outcome = xnnlower("lower", model, "-o", "right.pte", "--quantize", "static")
    assert outcome.status == 0 and "Matches eager layer by layer" in outcome.stdout

    right = (tmp_path / "right.pte").read_bytes()
    graph = read_blob(read_pte(right).methods["forward"].delegate_calls[0].delegate.blob)
    layer = [node for node in graph.nodes if node.op.name == "FullyConnected"][7]
    scale = graph.values[layer.outputs[0]].quantization.scale
    (tmp_path / "wrong.pte").write_bytes(right.replace(struct.pack("<f", scale), struct.pack("<f", 1.05 * scale)))
    report = tools.verify(model, "wrong.pte", quantize="static")
    assert not report.passed and "but other numbers" in report.checks[0].problem
    assert "A fresh lowering of the model passes" in report.notes[-1]


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_wrong_scale_in_one_layer_is_named(tmp_path, monkeypatch, scheme):
    """It changes the outputs less than rounding does."""

    def wrong_in_one_layer(layer):
        return channel_scales(layer) * (1.04 if any(module_of(origin) == "6" for origin in layer.origins) else 1)

    monkeypatch.setattr("xnnlower.backend.output.packing.channel_scales", wrong_in_one_layer)
    module, x = models.sensitive()
    with pytest.raises(tools.CheckFailed, match=r"6 is off by 0\.0\d+ on the same inputs") as failure:
        tools.lower((nn.Sequential(*list(module)[:12]).eval(), x), tmp_path / "out.pte", quantize=scheme)
    assert failure.value.report.divergence.module == "6" and list(tmp_path.iterdir()) == []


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
