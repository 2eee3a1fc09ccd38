"""Operators whose sizes XNNPACK's nodes do not follow by themselves."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import UNCHECKED, Model, check, each


def check_between(model, shape, ranges, change=lambda x: x, **options):
    """At both bounds of each dynamic axis, and between them."""
    dynamic = [{axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in ranges.items()}]
    picks = [min, max, lambda bounds: sum(bounds) // 2 + 1]
    shapes = [[pick(ranges[axis]) if axis in ranges else size for axis, size in enumerate(shape)] for pick in picks]
    example, *others = ((change(torch.randn(each)),) for each in (shape, *shapes))
    return check(model, *example, dynamic=dynamic, others=others, **options)


@pytest.mark.parametrize(
    ("shape", "ranges"), [((2, 9, 3), {1: (5, 20)}), ((1, 9, 16), {1: (5, 20)}), ((2, 9, 3), {0: (2, 4), 1: (5, 9)})]
)
def test_slices_from_the_end_keep_infinities_in_their_places(shape, ranges):
    cuts = [-1, slice(-2), slice(-3, None), slice(1, -1), slice(-3, -1), slice(None, -1, 2)]
    model = each(*(lambda x, cut=cut: x[:, cut] for cut in cuts), lambda x: x.roll(2, 1))
    check_between(model, shape, ranges, lambda x: x.masked_fill(x > 1, -math.inf), tolerance=0)


def test_a_causal_convolution_computes_only_what_is_read():
    convolution = nn.Conv1d(16, 16, 3, padding=2)
    whole = check_between(Model(lambda m, x: m.c(x)[..., :-2], c=convolution), (1, 16, 20), {2: (4, 40)})
    assert not whole.ops["StaticSlice"] and not whole.ops["DepthwiseConv2d"]
    last = Model(lambda m, x: m.c(torch.cat([x, x * 2], 2))[..., :-2].relu()[..., -1], c=convolution)
    (graph,) = check_between(last, (1, 16, 20), {2: (4, 40)}).graphs
    (layer,) = (node for node in graph.nodes if node.op.name == "Conv2d")
    assert graph.values[layer.inputs[0]].dims == (1, 1, 3, 16)


def test_whole_factors_on_a_long_image_are_filters():
    cases = [(2, "nearest"), (2, "bilinear"), ((4, 3), "bilinear"), (0.5, "bilinear")]
    model = each(*(lambda x, f=f, mode=mode: F.interpolate(x, scale_factor=f, mode=mode) for f, mode in cases))
    dynamic, others = [{2: Dim.AUTO(min=4, max=5), 3: Dim.AUTO(min=4, max=9000)}], [(torch.randn(1, 16, 4, 9),)]
    lowered = check(model, torch.randn(1, 16, 5, 6), dynamic=dynamic, others=others)
    layers = [node.params for graph in lowered.graphs for node in graph.nodes if node.op.name == "ConvTranspose2d"]
    assert layers and all(layer.group_output_channels >= 16 for layer in layers)
    assert not lowered.ops["BatchMatrixMultiply"]


def test_an_infinity_stays_in_its_pixel_and_channel():
    check_between(lambda x: F.interpolate(1 / x.relu(), scale_factor=2), (1, 16, 4, 5), {2: (3, 6), 3: (3, 7)})


def test_resizing_between_any_sizes():
    def model(m, x):
        options = [("nearest", False), ("bilinear", True), ("bicubic", True), ("bicubic", False)]
        return [
            F.interpolate(m.wider(x), scale_factor=2, mode="bilinear", align_corners=True),
            F.interpolate(F.avg_pool2d(x, 3, 2), x.shape[2:], mode="bilinear"),
            *(F.interpolate(x, (7, 11), mode=mode, antialias=antialias) for mode, antialias in options),
        ]

    check_between(Model(model, wider=nn.Conv2d(2, 32, 1)), (1, 2, 12, 13), {2: (6, 14), 3: (6, 17)}, config=UNCHECKED)


def test_nearest_resizing_from_the_middle_of_a_pixel():
    targets = [*({"scale_factor": factor} for factor in (2, 0.5, (3, 0.25))), {"size": (7, 11)}]
    model = each(*(lambda x, target=target: F.interpolate(x, **target, mode="nearest-exact") for target in targets))
    check(model, torch.randn(1, 2, 12, 13), tolerance=0)
    check_between(model, (1, 2, 12, 13), {2: (8, 14), 3: (8, 17)})


def test_circular_padding():
    def model(m, x):
        return m.layer(x), F.pad(x, (1, -2, 3, 0), "circular"), F.pad(x[0], (-1, 2), "circular")

    layer = nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")
    check_between(Model(model, layer=layer), (1, 2, 6, 7), {3: (5, 11)})
    check_between(layer, (1, 2, 6, 7), {2: (4, 8), 3: (5, 11)}, outside=None, delegates=None)


def test_powers_of_a_size():
    def model(x):
        length = x.shape[1]
        return x * length**-0.5, x / (length**2 + 1), 2 * torch.sym_sqrt(length) - x, x + 2 ** (length / 4)

    lowered = check_between(model, (2, 6), {1: (3, 11)}, outside=None)
    assert lowered.ops["Multiply"] and lowered.ops["Div"]


def test_convolutions_on_a_dynamic_image_avoid_a_slow_kernel():
    layers = nn.Conv2d(32, 64, 3, (2, 1), (1, 0)), nn.ReLU(), nn.Conv2d(64, 64, (1, 5), padding=(0, 4), dilation=2)
    lowered = check_between(nn.Sequential(*layers), (1, 32, 16, 16), {2: (3, 17), 3: (4, 18)}, target="avx2")
    assert not lowered.ops["Conv2d"]


def test_pixel_shuffles_on_a_dynamic_image():
    model = each(lambda x: F.pixel_shuffle(x, 2), lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 3) * 2, 3))
    check_between(model, (2, 36, 4, 5), {2: (3, 9), 3: (3, 8)}, tolerance=0)


@pytest.mark.parametrize(("batch", "ranges"), [(2, {2: (3, 12)}), (1, {2: (3, 7), 3: (4, 7), 4: (4, 6)})])
def test_convolutions_over_any_number_of_frames(batch, ranges):
    layers = [
        nn.Conv3d(4, 4, 3, padding=1),
        nn.Conv3d(4, 6, 3, 2, 1),
        *[nn.ConvTranspose3d(4, 2, 3, 2, 1)] * (batch - 1),
    ]
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers))
    check_between(model, (batch, 4, 6, 5, 5), ranges)


def test_patches_cut_out_and_put_back():
    windows = [(3, 1, 1, 1), (4, 1, 0, 2), ((2, 3), 2, (1, 2), (3, 1)), (2, 1, 0, 3)]
    both_ways = each(*(lambda x, w=w: (F.unfold(x, *w), F.fold(F.unfold(x, *w) * 2, (9, 11), *w)) for w in windows))
    check(both_ways, torch.randn(2, 3, 9, 11))
    check_between(lambda x: F.unfold(x, *windows[2]), (1, 3, 9, 11), {2: (8, 12), 3: (8, 14)}, tolerance=0)
