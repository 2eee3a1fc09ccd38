import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, each, with_statistics

HALF = 1e-2


def test_cnn_runs_in_float16():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)
    model = with_statistics(nn.Sequential(*layers, nn.Hardswish(), nn.Flatten(), nn.Linear(32, 4))).half()
    lowered = check(model, torch.randn(1, 3, 10, 10).half(), tolerance=HALF)
    assert "Convert" not in lowered.ops


def test_transformer_keeps_float16_weights():
    model = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True).eval().half()
    lowered = check(model, torch.randn(1, 5, 64).half(), tolerance=HALF)
    assert len(lowered.pte) < 1.3 * sum(parameter.nbytes for parameter in model.parameters())


def test_sums_that_would_overflow_run_in_float32():
    model = each(lambda x: F.layer_norm(x, (512,)), lambda x: F.rms_norm(x, (512,)), torch.mean, lambda x: x.std(1))
    check(model, (torch.randn(3, 512) * 300 + 1000).half(), tolerance=HALF)


def test_mixed_types():
    model = Model(
        lambda m, a, b: (a * b, m.up(a[None, None]), (a + m.shift).half()),
        up=nn.ConvTranspose2d(1, 2, 2).half(),
        shift=torch.randn(4),
    )
    check(model, torch.randn(3, 4).half(), torch.randn(3, 4), tolerance=HALF)


def test_a_scalar_is_compared_as_float16():
    check(each(lambda x: x >= 0.1, lambda x: x == 0.1), torch.tensor([0.1, 0.0999, 0.1001]).half())


def test_bfloat16_linear_is_opt_in():
    model, x = nn.Sequential(nn.Linear(8, 4)).bfloat16(), torch.randn(3, 8).bfloat16()
    assert check(model, x, tolerance=HALF, enable_bf16=True).datatypes("FullyConnected", 1) == {"FP16"}
    lowered = check(model, x, tolerance=HALF, outside=["addmm", "permute_copy"], delegates=0)
    assert any("enable_bf16" in refusal.advice for refusal in lowered.report)
