import pytest
import torch
from torch import nn

from xnnlower.hub.decoders.graphs import plain_graph
from xnnlower.judging.logits import Closeness
from xnnlower.quantization.graph.stored import copy_of
from xnnlower.quantization.journal import Journal
from xnnlower.quantization.searching import tuning
from xnnlower.quantization.searching.widths import quantize_weights
from xnnlower.support.report import no_progress


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(64, 32), nn.Linear(32, 32)

    def forward(self, tokens):
        rows = self.table(tokens)
        return nn.functional.linear(self.hidden(rows).tanh(), self.table.weight)


@pytest.fixture
def rounded():
    """A rounded graph, its original, and samples."""
    samples = [(tokens,) for tokens in torch.randint(64, (36, 100))]
    module = plain_graph(Tied(), samples[0])
    original = copy_of(module)
    quantize_weights(module, samples, 4, None, no_progress)
    return module, original, samples


def test_tuning_brings_the_logits_closer_and_is_kept(rounded, tmp_path):
    module, original, samples = rounded
    tokens, resumed, steps = torch.randint(64, (100,)), copy_of(module), []
    before = Closeness.of(module(tokens), original(tokens)).divergence
    tuning.tune_scales(module, original, samples, no_progress, Journal(tmp_path, "inputs"))
    assert Closeness.of(module(tokens), original(tokens)).divergence < 0.9 * before
    tuning.tune_scales(resumed, original, samples, steps.append, Journal(tmp_path, "inputs"))
    assert not steps and torch.equal(resumed(tokens), module(tokens))
    assert all(parameter.grad is None for parameter in original.parameters())


@pytest.mark.parametrize(("rate", "count"), [(3.0, 36), (tuning._RATE, 5)], ids=["harmful", "few samples"])
def test_factors_that_are_not_seen_to_help_are_dropped(rounded, monkeypatch, rate, count):
    module, original, samples = rounded
    before = module(*samples[0])
    monkeypatch.setattr(tuning, "_RATE", rate)
    tuning.tune_scales(module, original, samples[:count], no_progress, Journal())
    assert torch.equal(module(*samples[0]), before)
