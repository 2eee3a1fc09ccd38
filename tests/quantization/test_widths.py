"""Rounding, the change of basis, and the choice of bits, on graphs that have nothing of a language model."""

import pytest
import torch
from torch import nn

from xnnlower.quantization.graph.deferred import ELEMENTS_AT_ONCE, Deferred
from xnnlower.quantization.graph.parts import parts_of
from xnnlower.quantization.graph.siblings import merge_sibling_linears
from xnnlower.quantization.journal import Journal
from xnnlower.quantization.rounding.conditioning import Basis
from xnnlower.quantization.rounding.integers import round_to_nearest, round_with_correction
from xnnlower.quantization.rounding.operators import into_basis, rounded_rows
from xnnlower.quantization.rounding.simulation import Simulation
from xnnlower.quantization.searching.sensitive_rows import Budget
from xnnlower.quantization.searching.widths import quantize_weights
from xnnlower.support.errors import ToolError
from xnnlower.support.report import no_progress


def correlated(count, width):
    mixing = torch.randn(width // 8, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, width // 8) @ mixing + 0.2 * torch.randn(count, width)


def moments(x):
    return x.T @ x / len(x)


def error(got, want):
    return float((got - want).square().mean() / want.square().mean())


def traced(model, *inputs):
    return torch.export.export(model.eval().requires_grad_(False), inputs).module()


def stored_linears(module):
    return [part for part in parts_of(module) if part.is_layer and not part.obstacle]


def test_searched_scales_beat_the_full_range():
    weight = torch.randn(32, 512)
    steps = weight.abs().amax(1, keepdim=True) / 7
    assert error(round_to_nearest(weight, 4).real(), weight) < 0.7 * error((weight / steps).round() * steps, weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_correction_helps_on_inputs_that_it_has_not_seen(bits):
    weight, seen, unseen = torch.randn(48, 200), correlated(2000, 200), correlated(500, 200)
    rounded = round_with_correction(weight, bits, moments(seen))
    assert (rounded.values.min(), rounded.values.max()) == {4: (-8, 7), 8: (-127, 127)}[bits]
    missed = (unseen @ (rounded.real() - weight).T).square().mean()
    assert missed < 0.2 * (unseen @ (round_to_nearest(weight, bits).real() - weight).T).square().mean()
    assert missed < rounded.errors.mean() < 10 * missed  # The prediction includes the damping.


@pytest.mark.parametrize("x", [torch.zeros(9, 32), torch.ones(9, 32), torch.eye(32)[:3]], ids=["zero", "equal", "few"])
def test_dead_inputs_and_rows_of_zeros(x):
    weight = torch.randn(40, 32)
    weight[3], weight[:, 5] = 0, 0
    basis = Basis.choose(weight, moments(x))
    rounded = round_with_correction(basis.of_weight(weight), 4, basis.of_moments(moments(x)))
    assert (rounded.scales > 0).all() and not rounded.values[3].any()
    assert error(rounded.real(), basis.of_weight(weight)) < 0.1


def test_the_basis_keeps_the_product_and_tames_outliers():
    weight, x = torch.randn(64, 128), torch.randn(500, 128)
    x[:, 7] *= 100
    weight[:, 7] /= 100
    basis = Basis.choose(weight, moments(x))
    moved = into_basis(x, basis.gains, basis.mixer)
    assert error(moved @ basis.of_weight(weight).T, x @ weight.T) < 1e-9
    assert error(basis.of_moments(moments(x)), moments(moved)) < 1e-9
    plain = error(rounded_rows(x) @ weight.T, x @ weight.T)
    assert error(rounded_rows(moved) @ basis.of_weight(weight).T, x @ weight.T) < plain / 20


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud, self.other = nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 32)

    def forward(self, x, y, z):
        return self.quiet(x) + 30 * self.loud(y) + self.other(z)


def test_eight_bits_go_where_errors_cost_most():
    samples = [tuple(torch.randn(3, 100, 32))]
    budget = Budget(0.4, samples, lambda output: (output * torch.randn_like(output)).sum())
    layers = quantize_weights(traced(Branches(), *samples[0]), samples, 4, budget, no_progress)
    assert {layer.module: layer.bits for layer in layers} == {"quiet": 4, "loud": 8, "other": 4}
    assert all(5 * layer.bits - 2 < layer.decibels < 6 * layer.bits for layer in layers)


def test_siblings_become_one_linear():
    class Siblings(Branches):
        def forward(self, x):
            return self.quiet(x) * self.loud(x).view(-1, 32) + self.other(x.tanh())

    model, x = Siblings(), torch.randn(5, 32)
    module = traced(model, x)
    merge_sibling_linears(module)
    assert len(stored_linears(module)) == 2
    torch.testing.assert_close(module(x), model(x))


def test_no_width_is_left_in_float():
    model, x = nn.Sequential(nn.Linear(33, 50), nn.Linear(50, 7)), torch.randn(300, 33)
    module = traced(model, x)
    layers = quantize_weights(module, [(x,)], 4, None, no_progress)
    assert [(layer.bits, layer.reason) for layer in layers] == [(8, "an odd width"), (4, "")]
    assert not stored_linears(module) and error(module(x), model(x)) < 0.02


@pytest.mark.parametrize(("width", "bits", "most"), [(64, 4, 3e-3), (64, 8, 1e-4), (40, 4, 1e-4)])
def test_a_tied_table_is_looked_up_to_six_or_eight_bits(width, bits, most):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(100, width)

        def forward(self, tokens):
            rows = self.table(tokens)
            return rows, nn.functional.linear(rows.tanh(), self.table.weight)

    model, tokens = Tied(), torch.randint(100, (400,))
    module = traced(model, tokens)
    assert len(quantize_weights(module, [(tokens,)], bits, None, no_progress)) == 1
    assert error(module(tokens)[0], model(tokens)[0]) < most


def test_nan_in_calibration_is_told():
    x = torch.full((4, 32), torch.nan)
    with pytest.raises(ToolError, match="NaN"):
        quantize_weights(traced(nn.Linear(32, 32), x), [(x,)], 4, None, no_progress)


class Vocabulary(nn.Module):
    def __init__(self, loud):
        super().__init__()
        self.table, self.loud = nn.Embedding(4096, 64), loud

    def forward(self, tokens):
        rows = self.table(tokens)
        gains = torch.ones(4096).index_fill(0, torch.arange(4096)[self.loud], 30)
        return rows, nn.functional.linear(rows.tanh(), self.table.weight) * gains


@pytest.mark.parametrize(
    ("loud", "expected"), [(slice(256), [(3840, 4), (256, 8)]), (slice(-64, None), [(4032, 4), (64, 8)])]
)
def test_only_the_sensitive_rows_get_eight_bits(loud, expected):
    model, tokens = Vocabulary(loud), torch.randint(4096, (400,))
    module, (rows, scores) = traced(model, tokens), model(tokens)
    budget = Budget(0.1, [(tokens,)], lambda outputs: (outputs[1] * torch.randn_like(outputs[1])).sum())
    layers = quantize_weights(module, [(tokens,)], 4, budget, no_progress)
    assert [(layer.rows, layer.bits) for layer in layers] == expected
    assert error(module(tokens)[0], rows) < 3e-3 and error(module(tokens)[1], scores) < 5e-3
    torch.testing.assert_close(Simulation(module).run(tokens), module(tokens), atol=1e-3, rtol=1e-4)


def test_an_interrupted_run_resumes(tmp_path):
    model, samples = Branches(), [tuple(torch.randn(3, 100, 32))]
    budget = Budget(0.4, samples, lambda output: output.sin().sum())

    def run(journal, stop=None):
        def progress(step):
            steps.append(step)
            if step == stop:
                raise KeyboardInterrupt

        steps, module = [], traced(model, *samples[0])
        return quantize_weights(module, samples, 4, budget, progress, journal), module(*samples[0]).tolist(), steps

    with pytest.raises(KeyboardInterrupt):
        run(Journal(tmp_path, "inputs"), stop="Rounding layer 3 of 3")
    *resumed, steps = run(Journal(tmp_path, "inputs"))
    assert steps == ["Resuming after 2 of 3 layers", "Rounding layer 3 of 3"]
    *afresh, steps = run(Journal(tmp_path, "other inputs"))
    assert resumed == afresh and len(steps) == 4 and len(list(tmp_path.iterdir())) == 1


def test_a_deferred_weight_is_read_in_pieces_and_not_kept():
    weight, reads = torch.randn(3 * ELEMENTS_AT_ONCE // 1024, 1024), []
    deferred = Deferred(weight.shape, lambda rows: reads.append(rows.stop - rows.start) or weight[rows])
    x, indices = torch.randn(2, 1024, requires_grad=True), torch.tensor([[len(weight) - 1, 5]])
    results = [nn.functional.linear(x, each) for each in (deferred, weight)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.mean(), x) for each in results))
    assert torch.equal(nn.functional.embedding(indices, deferred), weight[indices])
    assert reads == [len(weight) // 3] * 6 + [1, 1]


def test_a_router_stays_in_float():
    class Routed(Branches):
        def forward(self, x):
            shares, _ = self.loud(x := x + self.other(x)).softmax(-1).topk(2)
            return self.quiet(x) * shares[:, :1]

    x = torch.randn(100, 32)
    module = traced(Routed(), x)
    merge_sibling_linears(module)
    assert {layer.module for layer in quantize_weights(module, [(x,)], 4, None, no_progress)} == {"quiet", "other"}
