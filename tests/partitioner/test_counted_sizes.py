"""Sizes that depend on values, and what is respelled to have them."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.nn import functional as F

from tests.lowering import UNCHECKED, Model, assert_matches, check, export, load_stock, lower
from xnnlower import tools
from xnnlower.support.errors import ToolError

PICKING = ["index_select", "nonzero", "view_copy"]


def check_with_none_and_all(model, **options):
    x = torch.randn(12, 8)
    others = [(-x.abs(),), (x.abs(),), (-x.abs(),), (torch.randn(12, 8),)]
    return check(model, x, others=others, **{"delegates": None, "outside": None, **options})


def test_layers_on_picked_rows():
    def model(m, x):
        rows = x[x[:, 0] > 0]
        return (
            m.norm(m.layer(rows)).softmax(-1),
            rows.amax(1),
            rows.cumsum(1),
            rows.sum(0),
            rows.mean(0),
            torch.cat([rows, x]) * 2,
        )

    parts = {"layer": nn.Linear(8, 16), "norm": nn.LayerNorm(16)}
    check_with_none_and_all(Model(model, **parts), outside=PICKING, delegates=2)


def test_windows_on_a_batch_that_may_be_empty():
    def model(m, x):
        images = m.layer(x[x[:, 0] > 0].view(-1, 2, 2, 2)).relu()
        return F.max_pool2d(images, 2), F.interpolate(images, (3, 3), mode="bilinear")

    check_with_none_and_all(Model(model, layer=nn.Conv2d(2, 4, 3, padding=1)), outside=PICKING, delegates=2)


def test_a_count_on_an_inner_axis_may_be_zero_too():
    def model(x):
        rows = x[x[:, 0] > 0]
        return (x @ rows.T).softmax(-1), rows @ x.T, rows.T @ rows

    check_with_none_and_all(model, outside=PICKING, delegates=2)


def test_no_rows_keep_their_columns():
    def model(x):
        is_picked = x[:, 0] > 0
        rows, labels = x[is_picked], x.argmax(1)[is_picked]
        joined = torch.cat([rows, labels[:, None]], 1), torch.stack([labels, labels + 1], 1), torch.hstack([rows, rows])
        return *joined, (x > 0).nonzero(), x[is_picked.nonzero().squeeze(1)], x[is_picked.nonzero()[:, 0]]

    check_with_none_and_all(model, tolerance=0)


def test_sorting_is_stable():
    def model(x):
        rows = x[x[:, 0] > 0]
        by_axis = *x.sort(0), *x.sort(descending=True, stable=True), (x > 0).argsort(stable=True), x.msort()
        return *by_axis, rows[rows[:, 1].argsort(descending=True)[:3]]

    awkward = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, -1.0, 1e-30, 2e-30, 1.0, 1 + 2**-23, 3e38])
    others = [(awkward[torch.randint(11, (12, 8))],) for _ in range(5)] + [(-torch.ones(12, 8),)]
    check(model, torch.randn(12, 8).round(), others=others, outside=None, delegates=None, tolerance=0)


def test_a_count_that_no_result_reads_is_dropped():
    def model(x):
        x[x[:, 0] > 0].sum()
        return x.tanh()

    check_with_none_and_all(model, outside=[], delegates=1)


def test_bounds_follow_from_the_operators():
    def model(m, x):
        count = (x[:, 0] > 0).sum().item()
        torch._check(count >= 0)
        return torch.ones(count, 8) * x[0], m.layer(x.repeat_interleave((x[:, 1] * 2).clamp(0, 3).long(), 0))

    assert "aten.linear.default" not in check_with_none_and_all(Model(model, layer=nn.Linear(8, 4))).outside


def test_a_size_with_no_bound_is_told_with_the_line_to_add():
    class Stretching(nn.Module):
        def forward(self, x, durations):
            stretched = x.repeat_interleave(durations, 0)
            return stretched.tanh()

    program = export(Stretching(), (torch.randn(3, 2), torch.tensor([1, 2, 3])))
    with pytest.raises(ToolError, match=r"test_counted_sizes.py:\d+.*`torch._check\(stretched.shape\[0\] <= 1000\)`"):
        tools.explain(program)


def test_picking_copies_whole_rows():
    def model(x):
        pairs = x.view(2, 6, 8)
        best = pairs[..., 0].topk(3)[1]
        gathered = pairs.gather(1, best[..., None].expand(-1, -1, 8))
        return x[best - 5], pairs[torch.arange(2)[:, None], best], gathered, x[x[:, 0] > 0][1:4], *torch.where(x > 1)

    lowered = check_with_none_and_all(model, tolerance=0)
    assert not {"aten.index.Tensor", "aten.gather.default"} & set(lowered.outside)


def test_experts_are_packed_and_never_copied():
    def model(m, x):
        chosen = x[:, :3].topk(2)[1]
        hidden = torch.einsum("td,tkhd->tkh", x, m.up[chosen]).relu()
        return (hidden[:, :, None] @ m.down[chosen].mT).sum(1)

    weights = {"up": torch.randn(3, 80, 64), "down": torch.randn(3, 64, 80)}
    one_sided = torch.randn(2, 64) - 9 * (torch.arange(64) == 1)
    options = {"dynamic": [{0: Dim.AUTO(max=9)}], "others": [(one_sided,)], "outside": None, "delegates": None}
    lowered = check(Model(model, **weights), torch.randn(5, 64), **options)
    assert not lowered.ops["BatchMatrixMultiply"] and len(lowered.pte) < 1.3 * sum(x.nbytes for x in weights.values())


def test_a_recurrent_layer_of_any_length(tmp_path, monkeypatch):
    model = Model(lambda m, x: m.layer(x), layer=nn.GRU(4, 6))
    with register_gru_while_loop_decomposition():
        program = export(model, (torch.randn(3, 1, 4),), [{0: Dim("length", min=2, max=7)}])
    monkeypatch.delattr(torch.autograd, "grad")  # No gradients are traced.
    lowered = lower(program)
    assert program.graph.find_nodes(op="placeholder")[0].meta["val"].requires_grad
    assert "scan" in lowered.outside and not lowered.ops["BatchMatrixMultiply"]
    run = load_stock(lowered.pte)
    for x in (torch.randn(length, 1, 4) for length in (7, 2, 5)):
        assert_matches(run(x), torch.no_grad()(model)(x))
    (tmp_path / "model.pte").write_bytes(lowered.pte)
    assert any("Fully Connected" in row.name for row in tools.profile(tmp_path / "model.pte", runs=1).operators)


def test_a_fixed_length_unrolls_under_the_decomposition_for_dynamic_ones():
    with register_lstm_while_loop_decomposition():
        check(Model(lambda m, x: m.layer(x), layer=nn.LSTM(4, 6)), torch.randn(2, 1, 4))


FAILING = {
    "three dimensions": lambda x, y: F.conv3d(x[:, :, None], y[:, :, None]),
    "channels_last": lambda x, y: F.grid_sample(x, y.permute(0, 2, 3, 1), "nearest", align_corners=False),
    "empty": lambda x, y: x.flatten().long()[x.flatten() > 9].view(-1, 1).any(1),
}


@pytest.mark.parametrize("cause", FAILING)
def test_a_fallback_that_would_fail_is_told(cause, tmp_path):
    layout = torch.channels_last if cause == "channels_last" else torch.contiguous_format
    program = export(FAILING[cause], [torch.randn(1, 2, 3, 3).to(memory_format=layout) for _ in range(2)])
    (warning,) = tools.explain(program).warnings
    assert cause in warning and "lowering.py:" in warning
    if cause == "three dimensions":
        with pytest.raises(ToolError, match="kernel fails on a convolution in three dimensions"):
            tools.lower(program, tmp_path / "model.pte")
        with pytest.warns(UserWarning, match=cause):
            lower(program, config=UNCHECKED)


def test_an_lstm_that_starts_from_one_tensor_of_zeros():
    def model(m, x):
        zeros = x.new_zeros(1, 2, 6)
        return m.layer(x, (zeros, zeros))

    with register_lstm_while_loop_decomposition():
        options = {"dynamic": [{0: Dim("length", min=2, max=7)}], "others": [(torch.randn(7, 2, 4),)]}
        lowered = check(
            Model(model, layer=nn.LSTM(4, 6)), torch.randn(3, 2, 4), outside=None, delegates=None, **options
        )
    assert "scan" in lowered.outside
