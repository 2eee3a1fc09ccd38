"""The blocks of U-Nets and detectors' necks: layers on enlarged images, and norms over groups of channels."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, assert_matches, check, export, load_stock, lower

LAYERS = {
    "3x3": lambda channels: nn.Conv2d(channels, 8, 3, padding=1),
    "1x1": lambda channels: nn.Conv2d(channels, 8, 1),
    "dilated": lambda channels: nn.Conv2d(channels, 8, (5, 3), padding="same", dilation=(3, 2), bias=False),
}


def decoder(layer, factor):
    def forward(m, x):
        small = m.first(x)
        large = F.interpolate(small, scale_factor=factor)
        skip = m.skip(F.interpolate(x, large.shape[2:], mode="bilinear"))
        return m.alone(large), m.joined(torch.cat([skip, large, F.interpolate(small.tanh(), scale_factor=factor)], 1))

    joined = nn.Sequential(layer(69), nn.ReLU())
    return Model(forward, first=nn.Conv2d(4, 32, 3), skip=nn.Conv2d(4, 5, 3, padding=1), alone=layer(32), joined=joined)


def widest_input(lowered):
    graph = lowered.graphs[0]
    layers = [node for node in graph.nodes if node.op.name in ("Conv2d", "FullyConnected")]
    return max(graph.values[node.inputs[1]].dims[-1] for node in layers)


@pytest.mark.parametrize(("name", "factor"), [("3x3", 2), ("1x1", 2), ("3x3", (1, 3)), ("dilated", (4, 2))])
def test_a_layer_reads_the_image_before_it_is_enlarged(name, factor):
    options = {"dynamic": [{0: Dim("batch", max=3)}], "others": [(torch.randn(3, 4, 5, 7),)]}
    assert widest_input(check(decoder(LAYERS[name], factor), torch.randn(2, 4, 5, 7), **options)) == 32


def test_in_float16():
    lowered = check(decoder(LAYERS["3x3"], 2), torch.randn(1, 4, 5, 4), precision="fp16", tolerance=1e-2)
    assert widest_input(lowered) == 32


@pytest.mark.parametrize("window", [{"stride": 2, "padding": 1}, {"padding": 0}, {"padding": 1, "groups": 2}])
def test_other_windows_read_the_enlarged_image(window):
    model = nn.Sequential(nn.Conv2d(4, 64, 3), nn.Upsample(scale_factor=2), nn.Conv2d(64, 8, 3, **window))
    assert check(model, torch.randn(1, 4, 5, 7)).ops["Conv2d"] == 2


@pytest.mark.parametrize("size", [(16, 16), (7, 1), (13, 29)])
@pytest.mark.parametrize("mean", [0, 1000])
def test_norms_of_pixels(size, mean):
    weight, bias = torch.randn(12), torch.randn(12)

    def model(x):
        # On an image that lies channels last, eager's own variance is lost beside a large mean.
        x = x.permute(0, 3, 1, 2).contiguous()
        return F.group_norm(x, 3, weight, bias), F.group_norm(x, 1), F.instance_norm(x, weight=weight)

    x, other = (torch.randn(batch, *size, 12) + mean for batch in (2, 1))
    lowered = check(model, x, dynamic=[{0: Dim("batch", max=3)}], others=[(other,)], tolerance=1e-3 if mean else 1e-5)
    assert lowered.ops["GlobalAvgPooling2d"]


def test_the_norm_of_a_flat_image_is_its_bias():
    bias, x = torch.randn(8), torch.full((1, 9, 9, 8), 0.7)
    lowered = lower(export(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2, bias, bias), [x]))
    assert not lowered.outside
    assert_matches(load_stock(lowered.pte)(x), bias.view(8, 1, 1).expand(1, 8, 9, 9))
