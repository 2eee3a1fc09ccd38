"""Operators at the ends of whole applications, and text models with a dynamic batch and length."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import requirements_of


def test_indices_of_extremes_take_the_first_of_a_tie():
    model = each(lambda x: x.argmax(1), lambda x: x.argmin(-1, True), lambda x: tuple(x.max(1)), lambda x: x.min(0)[1])
    check(model, torch.randn(2, 5, 8, 9).round(), tolerance=0, runtime="1.4.1")


def test_a_class_map_of_any_size():
    model = Model(lambda m, x: m.layer(x).argmax(1), layer=nn.Conv2d(3, 5, 1))
    dynamic = [{2: Dim.AUTO(max=30), 3: Dim.AUTO(max=30)}]
    check(model, torch.randn(1, 3, 9, 10), dynamic=dynamic, others=[(torch.randn(1, 3, 20, 3),)], runtime="1.4.1")


def test_indices_of_nan_and_infinity():
    model = each(
        lambda a, b: (a / b).argmax(1),
        lambda a, b: (a / b).argmin(1),
        lambda a, b: a.masked_fill(b < 9, -math.inf).argmax(1),
    )
    check(model, torch.randn(200, 3).round(), torch.randn(200, 3).round(), runtime="1.4.1")


def test_indices_leave_as_int32_unless_the_runtime_is_named():
    model, x = each(lambda x: x.tanh().argmax(1), lambda x: tuple(x.min(1))), torch.randn(200, 3)
    lowered = check(model, x, outside=["cumsum", "squeeze_copy"])
    assert all("runtime=" in refusal.advice for refusal in lowered.report)
    assert requirements_of(read_pte(lowered.pte)).runtime == "1.0"
    assert requirements_of(read_pte(check(model, x, runtime="1.5").pte)).runtime_reason == "an int64 result"


@pytest.mark.parametrize("flow", ["transform", "to_backend"])
def test_a_class_map_in_a_narrow_type_is_whole(flow):
    model = each(lambda x: x.argmax(1).to(torch.uint8), lambda x: x.argmin(1).int(), lambda x: x.max(1)[1] == 2)
    check(model, torch.randn(1, 5, 9, 9), flow=flow)


@pytest.mark.parametrize("shape", [(2, 100), (64, 1000)])
def test_few_indices_and_long_rows_stay_outside(shape):
    lowered = check(lambda x: x.tanh().argmax(1), torch.randn(shape), outside=["argmax"])
    assert "faster" in lowered.report[0].reason


@pytest.mark.parametrize("target", [{"size": (9, 100)}, {"scale_factor": (1.5, 0.4)}])
def test_cubic_and_antialiased_resizing(target):
    styles = [
        {"mode": "bicubic", "align_corners": True},
        *({"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic")),
    ]
    check(lambda x: [F.interpolate(x, **target, **style) for style in styles], torch.randn(1, 3, 20, 150))


def test_attention_with_a_dynamic_batch_and_length():
    def model(m, x, mask):
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return m.norm(x + m.out(attended.transpose(1, 2).flatten(2)))

    def inputs(batch, length):
        return torch.randn(batch, length, 32), torch.ones(batch, length).tril(1).bool()

    parts = {"qkv": nn.Linear(32, 96), "out": nn.Linear(32, 32), "norm": nn.LayerNorm(32)}
    dynamic = [{0: Dim("batch", max=4), 1: Dim("length", max=20)}] * 2
    check(Model(model, **parts), *inputs(2, 7), dynamic=dynamic, others=[inputs(1, 1), inputs(4, 20), inputs(3, 2)])


def test_static_axes_regroup_between_dynamic_ones():
    model = each(lambda x: x.unflatten(1, (2, 3, 2)).tanh(), lambda x: F.channel_shuffle(x[..., None], 3).exp())
    dynamic = [{0: Dim("batch", max=4), 2: Dim("length", max=9)}]
    check(model, torch.randn(2, 12, 5), dynamic=dynamic, others=[(torch.randn(3, 12, 8),)])


def test_running_sums():
    model = each(lambda x: x.cumsum(0), lambda x: x.cumsum(1), lambda x: x.masked_fill(x > 2, math.inf).cumsum(-1))
    others = [(torch.randn(3, n, 17),) for n in (2, 70)]
    check(model, torch.randn(3, 9, 17), dynamic=[{1: Dim("length", max=70)}], others=others)


def test_one_long_running_sum_stays_outside():
    check(lambda x: x.tanh().cumsum(0), torch.randn(2000), outside=["cumsum"])


def test_sliding_windows():
    model = each(
        *(lambda x, given=given: x.unfold(*given) * 2 for given in [(1, 5, 2), (1, 2, 7), (0, 3, 1), (1, 4, 4)])
    )
    check(model, torch.randn(4, 23, 3))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_borders_of_a_dynamic_axis(mode):
    def model(m, x):
        return m.layer(F.pad(x, (3, 3), mode)), F.pad(x.masked_fill(x > 9, -math.inf), (0, 2), mode)

    others = [(torch.randn(1, 4, n).index_fill(2, torch.tensor(0), 10),) for n in (5, 90)]
    dynamic = [{2: Dim("length", min=5, max=90)}]
    check(Model(model, layer=nn.Conv1d(4, 2, 7)), torch.randn(1, 4, 9), dynamic=dynamic, others=others)


def test_borders_of_a_dynamic_image():
    dynamic = [{2: Dim("height", min=4, max=20), 3: Dim("width", min=4, max=20)}]
    others = [(torch.randn(1, 3, 4, 20),)]
    check(lambda x: F.pad(x, (1, 2, 3, 1), "reflect").tanh(), torch.randn(1, 3, 7, 6), dynamic=dynamic, others=others)


def test_a_wide_border_of_one_dynamic_row_keeps_its_own_kernel():
    dynamic, others = [{2: Dim("length", min=100, max=900)}], [(torch.randn(1, 1, 700),)]
    check(
        lambda x: F.pad(x, (50, 50), "reflect").tanh(),
        torch.randn(1, 1, 200),
        dynamic=dynamic,
        others=others,
        outside=["reflection_pad1d"],
    )


@pytest.mark.parametrize("align_corners", [False, True])
def test_sampling_a_small_image(align_corners):
    def model(x, grid):
        return [F.grid_sample(x, grid, "bilinear", outside, align_corners) for outside in ("zeros", "border")]

    check(model, torch.randn(2, 4, 5, 7), torch.randn(2, 6, 3, 2))


def test_sampling_a_large_image_stays_outside():
    model = Model(lambda x, grid: F.grid_sample(x, grid.tanh(), align_corners=False))
    check(model, torch.randn(1, 3, 40, 40), torch.randn(1, 6, 3, 2), outside=["grid_sampler_2d"])


@pytest.mark.parametrize("resize_first", [True, False])
def test_a_camera_frame_to_a_class_map(resize_first):
    def model(m, frame):
        steps = [lambda x: F.interpolate(x, (48, 40), mode="bilinear"), lambda x: (x / 255 - m.mean) / m.deviation]
        image = frame.permute(2, 0, 1)[None].float()
        for step in steps if resize_first else steps[::-1]:
            image = step(image)
        return F.interpolate(m.layer(image), (50, 41), mode="bilinear").argmax(1).to(torch.uint8)

    parts = {"mean": torch.rand(3, 1, 1), "deviation": torch.rand(3, 1, 1) + 0.2, "layer": nn.Conv2d(3, 5, 3, 4, 1)}
    lowered = check(Model(model, **parts), torch.randint(256, (60, 70, 3), dtype=torch.uint8), target="armv9.2")
    (graph,) = lowered.graphs
    transposed = [graph.values[node.outputs[0]].dims for node in graph.nodes if node.op.name == "StaticTranspose"]
    assert lowered.ops["Div"] == lowered.ops["Multiply"] == 0
    assert transposed == [(1, 5, 12, 41)]


@pytest.mark.parametrize("align_corners", [False, True])
def test_scores_that_are_enlarged_for_any_batch(align_corners):
    def model(m, x):
        return F.interpolate(m.layer((x * m.scale + 3) / 7), (29, 31), mode="bilinear", align_corners=align_corners)

    model = Model(model, layer=nn.Conv2d(3, 4, 3, padding=1), scale=torch.tensor([2.0, -0.5, 9]).view(3, 1, 1))
    check(model, torch.randn(2, 3, 7, 40), dynamic=[{0: Dim("batch", max=3)}], others=[(torch.randn(3, 3, 7, 40),)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_indices_of_max_pooling(dtype):
    model = each(
        lambda x: F.max_pool2d(x[0], 3, 2, 1, ceil_mode=True, return_indices=True),
        lambda x: F.max_pool3d(x, (2, 3, 2), 1, (1, 1, 0), (1, 2, 3), return_indices=True),
        lambda x: F.max_pool1d(x[0, 0], 4, return_indices=True),
        lambda x: F.adaptive_max_pool2d(x[0], (4, 1), return_indices=True),
        lambda x: F.adaptive_max_pool3d(x, (2, 7, 5), return_indices=True),
        lambda x: F.adaptive_max_pool1d(x[0, 0], 3, return_indices=True),
    )
    x = torch.randn(1, 2, 3, 41, 70).round().to(dtype)
    check(model, x, outside=["cumsum", "squeeze_copy"], tolerance=0, config={"_check_ir_validity": False})
