import pytest
import torch
from torch import nn

from xnnlower import tools
from xnnlower.pipeline.float16 import fragile_modules
from xnnlower.support.report import no_progress

pytestmark = pytest.mark.usefixtures("one_process")


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(4))).eval()


def found(model, *samples):
    program = torch.export.export(model, (samples[0],))
    return fragile_modules(program, [[x.numpy()] for x in samples], [], [], no_progress)


def test_ordinary_model_keeps_nothing():
    assert found(layers(), torch.randn(4, 16)) == []


def test_overflow_in_any_sample_keeps_the_writer_and_its_readers():
    model = layers()
    model[1][0].weight.data *= 1e3
    assert found(model, torch.randn(4, 16)) == []
    assert found(model, torch.randn(4, 16), 300 * torch.randn(4, 16))[:3] == ["1.0", "1.1", "2.0"]


def test_layer_whose_terms_cancel_is_kept_alone():
    model = layers()
    model[0][0].weight.data -= model[0][0].weight.data.mean(1, keepdim=True)
    assert found(model, 2000 + torch.randn(4, 16)) == ["0.0"]


def test_mask_is_no_overflow():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 1, torch.finfo().min).softmax(-1)

    assert found(Masked(16, 16), torch.randn(4, 16)) == []


def test_lower_spares_what_it_finds_and_verify_takes_the_file(xnnlower, tmp_path):
    model, x = layers(), torch.randn(4, 16)
    model[1][0].weight.data *= 1e6
    model[2][0].weight.data /= 1e6
    report = tools.lower((model, x), "out.pte", precision="fp16", target="armv8.2", calibration=[x, 2 * x])
    assert report.verification.passed and "1.0, 1.1, 2.0" in report.notes[0]
    nodes = tools.inspect("out.pte").methods[0].delegates[0].nodes
    assert [node.datatype for node in nodes if node.kind == "FullyConnected"] == ["fp16", "fp32", "fp32", "fp16"]
    assert tools.verify((model, x), "out.pte").passed
    with pytest.raises(tools.ToolError, match="no module 9"):
        tools.explain((model, x), precision="fp16", keep_float32=["9"])
    assert "needs --precision" in xnnlower("explain", "model.pt2", "--keep-float32", "0").error
