"""Sizes that vary, on each release of ExecuTorch. These take too long to export for `make test`."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export._patches import register_lstm_while_loop_decomposition
from torch.nn import functional as F
from torchvision import ops

from tests.lowering import Model, export, lower
from tests.partitioner.test_detector_ends import in_a_chain, on_a_grid, regions
from tests.runtimes.replaying import eager_calls, replay
from tests.runtimes.wheels import RELEASES, runner_of


def picked_rows():
    def model(m, x):
        rows = x[x[:, 0] > 0]
        return m.norm(m.layer(rows)).softmax(-1), rows.sum(0), (x @ rows.T).tanh()

    x = torch.randn(12, 8)
    samples = [(-x.abs(),), (x,), (-x.abs(),), (x.abs(),), (x,)]
    return Model(model, layer=nn.Linear(8, 16), norm=nn.LayerNorm(16)), samples, None


def ends_and_factors():
    def model(x):
        resized = (
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x[..., :4], (3, 3), mode="bilinear"),
        )
        return *resized, x[:, :, :-1], x[..., -1], x.mean(3)[..., -2:], x.mean(3)[..., :-2], F.pixel_shuffle(x, 2)

    samples = [(torch.randn(1, 16, *sizes),) for sizes in ((6, 7), (4, 5), (5, 12))]
    return Model(model), samples, [{2: Dim.AUTO(min=4, max=6), 3: Dim.AUTO(min=5, max=9000)}]


def recurrent():
    layer = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3)
    samples = [(torch.randn(*sizes, 4),) for sizes in ((3, 4), (2, 7), (4, 2))]
    return (
        Model(lambda m, x: m.layer(x), layer=layer),
        samples,
        [{0: Dim("n", min=2, max=4), 1: Dim("t", min=2, max=7)}],
    )


def likely_boxes():
    def model(boxes, scores):
        is_likely = scores > 0
        return ops.nms(boxes[is_likely], scores[is_likely], 0.4)

    boxes, scores = on_a_grid(9)
    samples = [(boxes, scores), on_a_grid(124), (boxes, -scores), in_a_chain(300)]
    return Model(model), samples, [{0: Dim("boxes", min=2, max=300)}] * 2


def many_regions():
    model = Model(lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 0.5, 1))
    return model, [(torch.randn(2, 1024, 12, 12), regions(200))], None


@pytest.mark.parametrize("case", [picked_rows, ends_and_factors, recurrent, likely_boxes, many_regions])
def test_on_every_release(case):
    model, samples, dynamic = case()
    with register_lstm_while_loop_decomposition():
        program = export(model, samples[0], dynamic)
    lowered, calls = lower(program, runtime="1.0"), eager_calls(model, samples, 1e-5)
    for release in RELEASES:
        replay(runner_of(release), lowered.pte, calls)
