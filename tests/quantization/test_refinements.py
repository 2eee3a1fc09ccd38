"""The quantizer in eager: its plain numbers, and what each refinement gains on inputs that it has not seen."""

import pytest
import torch
from torch import nn

from tests.lowering import Model, quantized, with_statistics
from xnnlower.backend.target import Target
from xnnlower.quantization.measuring.accuracy import output_accuracy
from xnnlower.quantization.quantizer import Quantizer
from xnnlower.quantization.schemes import fixed_precisions
from xnnlower.quantization.searching.losses import estimate_losses
from xnnlower.support.report import no_progress


def calibrated(model, seen, refine=()):
    quantizer = Quantizer(torch.export.export(model.eval(), (seen[0],)), Target(), no_progress)
    quantizer.calibrate([[x.numpy()] for x in seen], refine, quantizer.parts)
    return quantizer


@torch.no_grad()
def sqnr(model, quantizer, choices, unseen):
    results = quantizer.results(choices, [[x.numpy()] for x in unseen])
    return output_accuracy("", 0, results, [[model(x).numpy()] for x in unseen], False).sqnr


def gain(model, data, scheme, refinement):
    """In dB. The last quarter of the data judges."""
    seen, unseen = data.tensor_split([3 * len(data) // 4])
    plain, refined = (calibrated(model, seen, refine) for refine in ((), [refinement]))
    assert sqnr(model, refined, {}, unseen) > 100, "the float model has changed"
    before, after = (sqnr(model, each, fixed_precisions(each.parts, scheme, None), unseen) for each in (plain, refined))
    return after - before


def test_plain_static_has_the_numbers_of_the_stock_quantizer():
    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([(x + self.branch(x)).relu(), self.up(self.down(x))], 1)
        return self.head(x)

    model = Model(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        branch=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        down=nn.Conv2d(8, 4, 2, 2),
        up=nn.ConvTranspose2d(4, 8, 2, 2),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )
    x = torch.randn(2, 3, 10, 10)
    quantizer = calibrated(with_statistics(model), [x])
    ((ours,),) = quantizer.results(fixed_precisions(quantizer.parts, "static", None), [[x.numpy()]])
    assert torch.equal(torch.from_numpy(ours), quantized(model, (x,))(x))


def test_ranges_ignore_a_wild_sample():
    data = torch.randn(24, 16, 32)
    data[3] *= 200
    assert gain(nn.Linear(32, 32), data, "static", "ranges") > 20


def test_bias_correction_removes_a_shift():
    assert gain(nn.Linear(64, 64), torch.randn(16, 16, 64) + 4, "int4", "bias") > 8


@pytest.mark.parametrize(
    "settings", [{"groups": 2, "dilation": 2}, {"padding": "same"}, {"stride": (2, 1), "padding": 1}]
)
def test_bias_correction_reads_the_windows_of_a_convolution(settings):
    model, x = nn.Conv2d(4, 6, (3, 5), **settings), torch.randn(1, 4, 12, 12) + torch.arange(4.0)[:, None, None]
    quantizer = calibrated(model, [x], ["bias"])
    (layer,) = quantizer.parts
    error = quantizer.forms.of(layer, "static").run(layer.nodes[0], x) - model(x)
    assert error.mean((0, 2, 3)).abs().max() < 0.01 * error.abs().max()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
@torch.no_grad()
def test_equalization_saves_the_quiet_channels_of_a_depthwise_block(activation):
    first, depthwise, last = nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 1, bias=False)
    loudness = torch.logspace(-1.7, 0, 32)
    first.weight *= loudness[:, None, None, None]
    first.bias *= loudness
    depthwise.weight /= loudness[:, None, None, None]
    model = nn.Sequential(first, activation(), depthwise, activation(), last)
    assert gain(model, torch.randn(16, 1, 8, 10, 10), "static", "equalize") > 6


@pytest.mark.parametrize("is_residual", [False, True])
@torch.no_grad()
def test_smoothing_tames_a_norms_loud_channels(is_residual):
    norm, left, right = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)
    norm.weight[:2] = 60
    for layer in (left, right):
        layer.weight[:, :2] /= 60

    def forward(self, x):
        x = self.norm(x)
        return self.left(x) * self.right(x) + (x / 100 if is_residual else 0)

    assert gain(Model(forward, norm=norm, left=left, right=right), torch.randn(16, 16, 64), "dynamic", "smooth") > 10


def test_rounding_in_groups_leans_on_correlated_inputs():
    data = torch.randn(16, 64, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(16, 64, 64)
    assert gain(nn.Linear(64, 48), data, "int4", "rounding") > 6


def test_estimated_losses_are_the_measured_ones():
    """Also behind an output of integers, and where a residual hides most of a layer's error."""
    parts = {name: nn.Linear(64, 64) for name in ("first", "faint", "last")}
    model = Model(lambda self, x: self.last((x := self.first(x).relu()) + self.faint(x) / 20), **parts)
    data = torch.randn(8, 16, 64)
    samples, quantizer = [[x.numpy()] for x in data], calibrated(model, data)
    layers = [part for part in quantizer.parts if part.is_layer]
    losses = estimate_losses(quantizer, {layer: ["int4"] for layer in layers}, {}, samples).of_parts
    for layer in layers:
        assert losses[layer, "int4"] == pytest.approx(10 ** (-sqnr(model, quantizer, {layer: "int4"}, data) / 10), 0.4)

    classes = calibrated(Model(lambda self, x: self.model(x).argmax(-1), model=model), data)
    options = {part: ["int4"] for part in classes.parts if part.is_layer}
    assert list(estimate_losses(classes, options, {}, samples).of_parts.values()) == list(losses.values())


def test_shared_weight_is_one_part_and_a_write_through_a_view_survives():
    def forward(self, x):
        hidden = self.layer(x)
        hidden[:, :8] = 1
        with torch.no_grad():
            return self.layer(hidden)

    model, data = Model(forward, layer=nn.Linear(16, 16)), torch.randn(8, 4, 16)
    quantizer = calibrated(model, data, ["ranges", "bias", "rounding"])
    assert [(part.name, len(part.nodes)) for part in quantizer.parts] == [("layer", 2)]
    assert 30 < sqnr(model, quantizer, dict.fromkeys(quantizer.parts, "static"), data) < 60


def test_normalized_weights_are_quantized_and_other_layers_say_why_not():
    def forward(self, x):
        return torch.einsum("bcl,cld->bd", self.gru(self.conv(x))[0], self.mixing)

    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    model, data = Model(forward, conv=conv, gru=nn.GRU(6, 5), mixing=torch.randn(4, 5, 3)), torch.randn(8, 2, 4, 8)
    quantizer = calibrated(model, data)
    assert {part.name: part.refusal("static") for part in quantizer.parts} == {
        "conv": "",
        "gru": "a recurrent layer has no quantized form",
        "einsum": "its weight is read by einsum, and not as a linear's",
    }
    assert 25 < sqnr(model, quantizer, {quantizer.parts[0]: "static"}, data) < 60


def test_only_the_token_that_is_read_is_computed():
    def forward(self, x):
        x = self.early(x)
        x = x + self.project(x + x.mean(1, keepdim=True))
        return (x + self.block(x) * self.gains)[:, 2]

    block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    model = Model(forward, early=nn.Linear(16, 16), project=nn.Linear(16, 16), block=block, gains=torch.randn(16))
    data = torch.randn(2, 3, 5, 16)
    quantizer = calibrated(model, data[:1], ["smooth"])
    written = {part.name: quantizer.survey.elements[part.nodes[0]] for part in quantizer.parts if part.is_layer}
    assert written == {"early": 3 * 5 * 16, "project": 3 * 16, "block.1": 3 * 32, "block.3": 3 * 16}
    assert sqnr(model, quantizer, {}, data) > 100


def test_buffer_that_is_written_through_a_view_is_no_weight():
    def forward(self, x):
        self.memory[:4] = self.layer(x)
        return x @ self.memory.T + nn.functional.linear(x, self.memory * 2)

    model, data = Model(forward, layer=nn.Linear(16, 16), memory=torch.zeros(6, 16)), torch.randn(8, 4, 16)
    quantizer = calibrated(model.requires_grad_(False), data)
    choices = {part: "dynamic" for part in quantizer.parts if not part.refusal("dynamic")}
    assert [part.name for part in choices] == ["layer"] and 30 < sqnr(model, quantizer, choices, data) < 60
