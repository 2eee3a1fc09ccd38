import math
import os
import subprocess
import sys

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, assert_matches, check, each, export, load_stock, with_statistics
from xnnlower import XnnpackPartitioner
from xnnlower.backend.passes.precision.half import LONGEST_SUM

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


def half(*values):
    return torch.tensor(values).half()


def enlarged(x):
    """XNNPACK has no float16 kernel for this on x86, so it widens what follows, as on an older phone."""
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def test_padding_after_a_node_that_xnnpack_widens():
    model = each(
        lambda x: F.pad(enlarged(x), (1, 0), value=0.5),
        lambda x: F.pad(enlarged(x).float(), (1, 0), value=0.1),
        lambda x: F.pad(enlarged(x) * 2, (0, 3), value=-math.inf).softmax(-1),
    )
    check(model, torch.randn(1, 2, 4, 4).half(), tolerance=HALF)


def test_filters_that_xnnpack_widens_load_with_the_weight_cache(tmp_path):
    model = Model(lambda m, x: m.layer(enlarged(x)), layer=nn.Conv2d(8, 8, 3).half())
    lowered = check(model, torch.randn(1, 8, 4, 4).half(), tolerance=HALF, runtime="1.5")
    assert lowered.datatypes("Conv2d", 1) == {"FP16"}
    (tmp_path / "model.pte").write_bytes(lowered.pte)
    # glibc then fills fresh memory, so the cache's uninitialized callback is never null by luck.
    environment = os.environ | {"MALLOC_PERTURB_": "90", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    code = "from xnnlower.tools import stock_runtime; stock_runtime.load('model.pte')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_filters_that_methods_share_are_stored_once_in_float32():
    model, inputs = nn.Linear(256, 256).half(), {"one": torch.randn(1, 256).half(), "many": torch.randn(5, 256).half()}
    programs = {name: export(model, [x]) for name, x in inputs.items()}
    edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
    assert all("delegate" in edge.exported_program(name).graph_module.code for name in inputs)
    pte = edge.to_executorch().buffer
    assert pte.count(model.weight.detach().float().numpy().tobytes()) == 1
    for name, x in inputs.items():
        assert_matches(load_stock(pte, name)(x), model(x), HALF)


@pytest.mark.parametrize(
    ("function", "op", "x"),
    [
        (torch.sin, "Sin", half(1, 1742, 8108)),
        (torch.cos, "Cos", half(1, 1323, 8108)),
        (torch.exp, "Exp", half(1, 10.75)),
        (torch.log, "Log", half(1, 65504)),
        (torch.sqrt, "SquareRoot", half(-0.0, 4)),
        (lambda x: x / (x.abs() + 1), "Div", half(0, 2)),
        (lambda x: x + 1e-6, "Add", half(0, 1e-5)),
        (lambda x: x.clamp(min=1e-6), "Clamp", half(0, 1e-5)),
        (lambda x: x @ x.T, "BatchMatrixMultiply", half([1, 2], [3, 4])),
    ],
)
def test_what_float16_kernels_get_wrong_runs_in_float32(function, op, x):
    assert check(function, x, tolerance=HALF).datatypes(op) == {"FP32"}


def test_long_sums_are_split_and_stay_in_float16():
    layers = {"linear": nn.Linear(2500, 4).half(), "convolution": nn.Conv2d(200, 4, 3, padding=1).half()}
    model = Model(lambda m, x, image: (m.linear(x), m.convolution(image).relu()), **layers)
    lowered = check(model, torch.randn(2, 2500).half(), torch.randn(1, 200, 3, 3).half(), tolerance=HALF)
    (graph,) = lowered.graphs
    filters = [graph.values[node.inputs[1]] for node in graph.nodes if node.op.name in ("FullyConnected", "Conv2d")]
    assert max(math.prod(filter.dims[1:]) for filter in filters) <= LONGEST_SUM
    assert lowered.datatypes("FullyConnected") == lowered.datatypes("Conv2d") == {"FP16"}


def test_a_scale_is_not_folded_into_denormals():
    model = Model(lambda m, x: m.layer(x * m.scale), layer=nn.Linear(2, 4).half(), scale=half(1, 1e-4))
    assert check(model, half([1, 2e4], [-1, 1e4]), tolerance=HALF).ops["Multiply"] == 1


def test_float32_beside_float16_keeps_its_range_and_digits():
    def model(m, x):
        y, big = m.layer(x), x * 100
        return (
            y.float() * 30000,
            (y.float() + 5000).sin(),
            x.tanh(),
            (big * big).clamp(max=9),
            big.float() * big.float(),
        )

    layer = nn.Linear(4, 8).half()
    layer.weight.data, layer.bias.data = torch.randint(-3, 4, (8, 4)).half(), torch.ones(8).half()
    check(Model(model, layer=layer), torch.randint(-9, 9, (4, 4)).half(), tolerance=1e-3)


def test_a_float32_twin_is_not_merged():
    lowered = check(lambda x: (x.tanh(), x.float().tanh()), torch.randn(9).half(), tolerance=1e-3)
    assert lowered.datatypes("Tanh") == {"FP16", "FP32"}


def test_all_readers_see_one_rounding():
    def model(x):
        y, z = x / 3, x.exp()
        return y == y.amin(-1, keepdim=True), (z.amax(-1, keepdim=True) - z).sqrt() > 0, (x * 0.1).floor(), x - 1000.3

    check(
        model,
        torch.randint(-9, 9, (4, 16)).half() * torch.tensor([[1], [0.3], [1], [0.7]]).half(),
        tolerance=0,
        outside=None,
        delegates=None,
    )


def test_nothing_overflows_in_the_middle_of_an_operator():
    norm = nn.BatchNorm1d(4).half()
    norm.running_mean.fill_(200)
    norm.running_var.fill_(1e-5)
    weight = (torch.randn(4, 4) * 300).half()
    model = Model(
        lambda m, x: (
            m.norm(x),
            torch.addmm(x, x, x.T, alpha=1e-3),
            torch.addmm(x, x, weight, alpha=1e-3),
        ),
        norm=norm,
    )
    check(model, (torch.randn(4, 4) + 200).half(), tolerance=HALF)


def test_an_overflow_between_operators_is_kept():
    check(lambda x: x.exp() / 1000, half(1, 12), tolerance=HALF)
