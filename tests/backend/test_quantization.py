import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torchao import quantization as ao

from tests.lowering import Model, check, quantized, with_statistics

FLOWS = ["transform", "to_backend"]
# One step of an int8 output, and a few of those before it.
STEPS = 3e-2
decomposed = torch.ops.quantized_decomposed


def network():
    def forward(m, x):
        y = m.stem(x)
        y = F.hardtanh(y + m.depthwise(y)) * y
        y = torch.cat([F.max_pool2d(y, 2), m.down(F.pad(y, (1, 0, 1, 0)))], 1)
        return m.head(F.adaptive_avg_pool2d(y, 1).flatten(1))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    parts = {
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "down": nn.Conv2d(8, 4, 3, 2),
        "head": nn.Linear(12, 5),
    }
    return with_statistics(Model(forward, stem=stem, **parts))


@pytest.mark.parametrize(("options", "flow"), [({}, "transform"), ({"per_channel": False}, "to_backend")])
def test_static_int8_from_end_to_end(options, flow):
    x = torch.randn(2, 3, 8, 8)
    model = quantized(network(), [x], **options)
    lowered = check(model, x, tolerance=STEPS, flow=flow)
    for op in ("Conv2d", "DepthwiseConv2d", "FullyConnected", "Add", "Multiply", "MaxPooling2d", "GlobalAvgPooling2d"):
        assert lowered.datatypes(op) == {"QINT8"}, op


def test_quantization_aware_training():
    x = torch.randn(2, 3, 8, 8)
    model = quantized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), [x], qat=True)
    assert check(model, x, tolerance=STEPS).ops == {"Convert": 2, "StaticTranspose": 2, "Conv2d": 1}


def fake_quantized(x, scale, zero_point=0, limits=(-128, 127), dtype=torch.int8):
    parameters = scale, zero_point, *limits, dtype
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *parameters), *parameters)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: F.avg_pool2d(x, 3, 1, 1), "DepthwiseConv2d"),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), "StaticResizeBilinear2D"),
        (lambda x: F.interpolate(x, scale_factor=2), "Concatenate2"),
        (lambda x: F.pad(x, (1, 2))[:, 1:], "StaticConstantPad"),
        (F.hardswish, "Hardswish"),
    ],
)
def test_operators_stay_in_int8_between_different_parameters(function, op):
    model = Model(lambda x: fake_quantized(function(fake_quantized(x, 0.03, 5)), 0.035, -9))
    assert check(model, torch.randn(1, 4, 6, 6), tolerance=STEPS).datatypes(op) == {"QINT8"}


def test_compositions_run_in_float_between_quantized_neighbours():
    def model(x):
        x = fake_quantized(x, 0.03, 120, (0, 255), torch.uint8)
        results = F.layer_norm(x, (6,)), x.softmax(1), F.scaled_dot_product_attention(x, x, x), x.sum(2)
        return [fake_quantized(y, 0.04, 0, (-100, 100)) for y in results]

    check(model, torch.randn(1, 4, 6, 6), tolerance=STEPS)


def test_int8_crosses_the_boundary():
    def model(integers):
        x = decomposed.dequantize_per_tensor(integers, 0.1, 3, -128, 127, torch.int8)
        again = decomposed.dequantize_per_tensor(integers, 0.25, -7, -128, 127, torch.int8)
        return decomposed.quantize_per_tensor(x.relu(), 0.1, 3, -128, 127, torch.int8), again

    check(model, torch.arange(-128, 128, dtype=torch.int8))


@pytest.mark.parametrize("flow", FLOWS)
def test_dynamic_int8(flow):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Linear(6, 9))
    x = torch.randn(2, 3, 8, 8)
    lowered = check(quantized(model, [x], dynamic=True), x, tolerance=STEPS, flow=flow)
    assert lowered.datatypes("Conv2d") == lowered.datatypes("FullyConnected") == {"QDINT8"}


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    ("config", "stored", "tolerance"),
    [
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), "QBINT4", STEPS),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0)), "QCINT4", STEPS),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)), "QCINT4", 1e-5),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)), "QCINT4", 1e-5),
        (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), "QCINT8", 1e-5),
        (ao.Int8WeightOnlyConfig(), "QCINT8", 1e-5),
    ],
)
def test_torchao_weights_stay_quantized(config, stored, tolerance, flow):
    model = nn.Sequential(nn.Linear(256, 128), nn.ReLU()).eval()
    model[0].weight.data[3] = 0
    ao.quantize_(model, config)
    dynamic, others = [{1: Dim("length", max=9)}], [(torch.randn(1, 9, 256),)]
    lowered = check(model, torch.randn(1, 3, 256), tolerance=tolerance, flow=flow, dynamic=dynamic, others=others)
    assert stored in lowered.datatypes("FullyConnected", 1)
    assert len(lowered.pte) < 256 * 128 * (0.5 if "4" in stored else 1) + 12_000


def test_one_filter_with_two_sets_of_scales():
    integers, zeros = torch.randint(-127, 127, (8, 16), dtype=torch.int8), torch.zeros(8, dtype=torch.int64)
    scales = torch.rand(2, 8) + 0.1
    scales[0, 2] = 0

    def model(x):
        weights = (decomposed.dequantize_per_channel(integers, s, zeros, 0, -127, 127, torch.int8) for s in scales)
        return [F.linear(x, weight) for weight in weights]

    assert check(model, torch.randn(3, 16)).datatypes("FullyConnected", 1) == {"QCINT8"}


@pytest.mark.parametrize("scales", [(0.02, 0.03, 0.04), (0.02, 0.002, 0.02)])
@pytest.mark.parametrize("step", [torch.neg, lambda x: x * 2.0, lambda x: x + 0.0])
def test_a_requantization_between_two_steps_is_kept(step, scales):
    def model(x):
        return fake_quantized(step(fake_quantized(step(fake_quantized(x, scales[0])), scales[1])), scales[2])

    check(model, torch.linspace(-1.21, 1.21, 32), tolerance=4e-2)


def test_an_extreme_factor_stays_out_of_the_scales():
    weights = torch.randint(-127, 128, (4, 8), dtype=torch.int8)

    def model(x):
        filter = decomposed.dequantize_per_channel(weights, torch.full([4], 0.01), None, 0, -128, 127, torch.int8)
        return [F.linear(x + i, filter) * torch.tensor([1, factor, 1, 1]) for i, factor in enumerate((1e-38, 1e35))]

    check(model, torch.randn(3, 8))


def test_a_bias_keeps_its_digits_beside_a_mask():
    integers, bias = torch.tensor([[1, -1], [2, 0]], dtype=torch.int8), torch.tensor([0.13, 0.27])

    def model(mask):
        weight = decomposed.dequantize_per_tensor(integers, 0.1, 0, -127, 127, torch.int8)
        return fake_quantized(torch.nn.functional.linear(mask.float(), weight, bias), 0.01)

    check(model, torch.rand(9, 2) > 0.5)


def test_torchaos_products_of_integers_run_as_dynamic_linears():
    settings = [{}, {"act_mapping_type": ao.MappingType.ASYMMETRIC}, {"granularity": ao.PerTensor()}]
    model = nn.Sequential(*(nn.Linear(128, 128, bias=i != 1) for i in range(len(settings)))).eval()
    for layer, setting in zip(model, settings, strict=True):
        ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig(**setting))
    dynamic, others = [{1: Dim("length", max=9)}], [(torch.randn(1, 9, 128),)]
    lowered = check(model, torch.randn(1, 3, 128), tolerance=STEPS, dynamic=dynamic, others=others)
    assert lowered.ops == {"Convert": 3, "FullyConnected": 3}
    assert (lowered.datatypes("FullyConnected"), lowered.datatypes("FullyConnected", 1)) == ({"QDINT8"}, {"QCINT8"})
