import dataclasses
import random

import pytest
import torch

from tests.differential import campaign
from tests.differential.drawing import Batch, batch_of, options_of
from tests.differential.graphs import Description, Graph, Input, Options
from tests.differential.judging import NotOurs, Sample, judge
from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.operators.registry import CONFIGS, aten
from xnnlower.backend.target import TARGET_NAMES


def graph(inputs, *steps, quantization=None, **options):
    return Batch(Options(**options), (Description(tuple(inputs), steps, quantization=quantization),))


# Graphs that once failed.
FOUND = {
    "a reshape to a size that can be zero": graph(
        [Input((3, 5, 5), dynamic=(0, 1))], ("reshape", 0, 4, 9632), ("activation", 0, 0, 1)
    ),
    "a reshape that a guard makes static": graph(
        [Input((2, 4, 4, 8)), Input((3, 4), dynamic=(0, 1))], ("reshape", 0, 4, 5), ("permute", 0, 0, 3)
    ),
    "a constant along two dynamic axes": graph(
        [Input((4, 6, 6, 3), dynamic=(2, 3)), Input((2, 2, 1, 1, 2, 1, 3), "int64")],
        *(("reshape", 3, 2, 32518), ("linear", 0, 1, 186758), ("convolution", 1, 2, 229)),
    ),
    "a size that divides by zero within its bounds": graph(
        [Input((2,), "int32"), Input((4, 2, 2), "int64", dynamic=(0,))],
        *(("linear", 0, 4, 425), ("shuffle", 0, 2, 616), ("binary", 0, 0, 31575), ("with_scalar", 0, 5, 421)),
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found_graphs(name):
    judge(FOUND[name])


def verdict(batch):
    try:
        judge(batch)
    except NotOurs:
        return "not ours", ""
    return "right", ""


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6])
def test_random_graphs(seed):
    drawn = batch_of(seed)
    batch = Batch(dataclasses.replace(drawn.options, also_without_passes=True), drawn.descriptions)
    parts = [part for group in campaign.by_kind(batch) for part in campaign.verdicts(group, verdict)]
    assert sum(len(part.descriptions) for part, result, _ in parts if result == "right") == len(batch.descriptions)


def test_every_option_is_drawn():
    options = [options_of(random.Random(seed)) for seed in range(200)]
    assert {each.target for each in options} == set(TARGET_NAMES)
    assert {(each.precision, each.runtime) for each in options} >= {("fp16", "1.0"), ("fp16", None), ("fp32", "1.5")}


@pytest.mark.parametrize(
    ("error", "options"), [(1e-3, {}), (0.3, {"precision": "fp16"}), (0.5, {"quantization": "static"})]
)
def test_a_planted_fault_is_found(monkeypatch, error, options):
    batch = graph([Input((16, 32))], ("heavy_linear", 0, 0, 1), ("permute", 0, 0, 1), **options)
    judge(batch)
    config = CONFIGS[aten.permute_copy.default]
    wrong = dataclasses.replace(config, visitor=lambda x, dims: add(config.visitor(x, dims), error))
    monkeypatch.setitem(CONFIGS, aten.permute_copy.default, wrong)
    with pytest.raises(AssertionError, match="not close"):
        judge(batch)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_allowance_covers_noise_in_a_blank_region(precision):
    steps = ("heavy_convolution", 0, 0, 6), ("steep_at_zero", 0, 0, 6)  # With no bias; `normalize`.
    model = Graph(Description((Input((1, 16, 12, 12), blank="end"),), steps), Options(precision=precision))
    (x,) = model.example
    sample = Sample(model, [x])
    sample.check(model(x * (1 + 1e-7 * torch.randn_like(x))))
    with pytest.raises(AssertionError, match="not close"):
        sample.check(model(x + 1e-7 * torch.randn_like(x)))


def test_a_failing_batch_shrinks_to_a_text_that_replays():
    def convolves(batch):
        return any(name == "convolution" for each in batch.descriptions for name, *_ in each.steps)

    smallest = campaign.shrunk(next(filter(convolves, map(batch_of, range(9)))), convolves)
    (description,) = smallest.descriptions
    assert [name for name, *_ in description.steps] == ["convolution"] and smallest.options == Options()
    assert campaign.parsed(campaign.spelled(smallest)) == smallest
