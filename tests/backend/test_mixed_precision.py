"""`precision="fp16"`: a float32 model whose layers run in float16."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, quantized, with_statistics
from xnnlower import XnnpackPartitioner

HALF = {"precision": "fp16", "tolerance": 1e-2}
NORMS = {"layer": nn.LayerNorm(24), "group": nn.GroupNorm(4, 32), "instance": nn.InstanceNorm2d(32, affine=True)}


def cnn():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.Hardswish()
    return with_statistics(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)))


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_a_cnn_has_one_cast_at_each_end_and_half_the_weights():
    model, dynamic = cnn(), [{2: Dim.AUTO(min=10, max=40), 3: Dim.AUTO(min=10, max=40)}]
    options = {"dynamic": dynamic, "others": [(torch.randn(1, 8, 31, 12),)], "runtime": "1.5", **HALF}
    assert check(model, torch.randn(1, 8, 16, 18), **options).datatypes("Conv2d") == {"FP16"}
    lowered = check(model, torch.randn(1, 8, 16, 18), runtime="1.5", **HALF)
    assert lowered.ops["Convert"] == 2
    assert len(lowered.pte) < 0.6 * weight_bytes(model)


def test_x86_only_stores_float16():
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    lowered = check(model, torch.randn(3, 128), target="avx2", precision="fp16", tolerance=1e-3)
    assert (lowered.datatypes("FullyConnected"), lowered.datatypes("FullyConnected", 1)) == ({"FP32"}, {"FP16"})


def test_a_transformer_keeps_norms_and_masks_in_float32():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, norm_first=True)
    model = Model(lambda m, x, mask: m.layer(m.layer(x * 3000, mask), mask), layer=layer)

    def inputs(n):
        return torch.randn(1, n, 64), torch.full((n, n), -1e9).triu(1)

    length = Dim("n", max=40)
    lowered = check(model, *inputs(9), dynamic=[{1: length}, {0: length, 1: length}], others=[inputs(30)], **HALF)
    assert lowered.datatypes("Softmax") == lowered.datatypes("Square") == {"FP32"}
    assert "FP16" in lowered.datatypes("BatchMatrixMultiply")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("batch", [{}, {0: Dim.AUTO}], ids=["static", "dynamic"])
def test_a_norm_of_float16_results_takes_its_mean_once(norm, batch):
    model = Model(lambda m, x: m.norm(m.layer(x) + x), layer=nn.Conv2d(32, 32, 3, padding=1), norm=NORMS[norm])
    x, options = torch.randn(2, 32, 4, 24), {"dynamic": [batch], **HALF}
    once, twice = (check(model, x, keep_float32=kept, **options).ops for kept in ([], ["norm"]))
    assert once["Subtract"] < twice["Subtract"]


def test_a_norm_ahead_of_the_layers_still_centres_a_level_row_exactly():
    model = nn.Sequential(nn.LayerNorm(96, eps=1e-12), nn.Linear(96, 64), nn.Linear(64, 64))
    check(model, 1000 * torch.rand(8, 1).repeat(1, 96), **HALF)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_mask_of_bools_is_exact_in_float16(is_constant):
    mask = torch.rand(9, 9) > 0.5
    mask[2] = False

    def model(m, x, given):
        for _ in range(1 if is_constant else 2):
            query, key, value = (layer(x) for layer in m.layers[:3])
            x = m.layers[3](F.scaled_dot_product_attention(query, key, value, mask if is_constant else given))
        return x

    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
    lowered = check(Model(model, layers=layers), torch.randn(1, 2, 9, 64), mask, **HALF)
    assert lowered.datatypes("Softmax") == lowered.datatypes("BatchMatrixMultiply") == {"FP16"}


@pytest.mark.parametrize(("target", "type"), [("armv8.2", "FP16"), ("any", "FP32")])
def test_gelu_is_float16_on_arm_only(target, type):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    assert check(model, 5 * torch.randn(4, 64), target=target, **HALF).datatypes("Gelu") == {type}


def test_small_scores_survive_in_the_last_layer():
    model = cnn()
    model[-1].weight.data *= 0.2
    model[-1].bias.data.zero_()
    model[4].weight.data *= 0.02
    model[4].bias.data.zero_()
    assert check(model, torch.randn(1, 8, 16, 18), **HALF).datatypes("FullyConnected") == {"FP32"}


@pytest.mark.parametrize(("activation", "types"), [(nn.ReLU, {"FP16", "FP32"}), (nn.SiLU, {"FP16"})])
def test_a_depthwise_network_of_relus_keeps_its_stem(activation, types):
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 64, 3), nn.Conv2d(64, 64, 3)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, activation())))
    assert check(model, torch.randn(1, 3, 12, 12), **HALF).datatypes("Conv2d") == types


def test_attention_without_a_mask_runs_in_float16():
    lowered = check(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(1, 9, 64), **HALF)
    assert lowered.datatypes("Softmax") == lowered.datatypes("BatchMatrixMultiply") == {"FP16"}


def test_boxes_and_positions_keep_their_digits():
    def model(m, x, position):
        angles = (position * 0.37).sin()
        return (m.head(m.body(x + angles).relu()).sigmoid() + position - 3000) * 8

    parts = {"body": nn.Linear(8, 64), "head": nn.Linear(64, 8)}
    lowered = check(Model(model, **parts), torch.randn(4, 8), 3000 + torch.rand(4, 8), precision="fp16", tolerance=1e-3)
    assert "FP16" in lowered.datatypes("FullyConnected")


def test_a_kept_module_may_exceed_float16():
    model = nn.Sequential(nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)))
    model[1][0].weight.data *= 3e5
    lowered = check(model, torch.randn(4, 64), keep_float32=["1"], **HALF)
    assert [
        graph.values[node.inputs[0]].datatype.name
        for graph in lowered.graphs
        for node in graph.nodes
        if node.op.name == "FullyConnected"
    ] == ["FP16", "FP32", "FP32"]


def test_weights_that_float16_cannot_hold_stay():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 8, bias=False))
    model[0].weight.data *= 1e-5
    model[2].weight.data *= 1e7
    assert check(model, torch.randn(4, 64), precision="fp16").datatypes("FullyConnected", 1) == {"FP32"}


def test_around_quantized_layers():
    x = torch.randn(4, 64)
    parts = {"first": nn.Linear(64, 64), "last": nn.Linear(64, 8)}
    middle = quantized(nn.Sequential(nn.Linear(64, 64)), [parts["first"](x).detach()])
    middle.train = lambda mode: middle
    model = Model(lambda m, x: m.last(m.middle(m.first(x))), middle=middle, **parts)
    assert check(model, x, precision="fp16", tolerance=3e-2).datatypes("FullyConnected") == {"FP16", "QINT8"}


def test_an_unknown_precision():
    with pytest.raises(ValueError, match="fp32 or fp16, not 'int8'"):
        XnnpackPartitioner(precision="int8")


def test_a_misspelled_module_warns():
    with pytest.warns(UserWarning, match="names no module of this method: 00"):
        check(nn.Sequential(nn.Linear(64, 4)), torch.randn(2, 64), keep_float32=["0", "00"], **HALF)
