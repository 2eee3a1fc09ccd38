import contextlib
import dataclasses

import pytest

from tests.differential import campaign
from tests.differential.campaign import batches, draw
from tests.differential.graphs import Description, Input
from tests.differential.judging import NotOurs, judge
from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.operators.registry import CONFIGS, aten


def graph(inputs, *steps, outputs=(), quantized=False):
    return Description(tuple(Input(*spec) for spec in inputs), steps, outputs, quantized)


# Graphs that once failed.
FOUND = {
    "a reshape to a size that can be zero": graph(
        [((3, 5, 5), "float32", False, (0, 1))], ("reshape", 0, 4, 9632), ("activation", 0, 0, 1)
    ),
    "a reshape that a guard makes static": graph(
        [((2, 4, 4, 8), "float32", False, ()), ((3, 4), "float32", False, (0, 1))],
        *(("reshape", 0, 4, 5), ("permute", 0, 0, 3)),
    ),
    "a constant along two dynamic axes": graph(
        [((4, 6, 6, 3), "float32", False, (2, 3)), ((2, 2, 1, 1, 2, 1, 3), "int64", False, ())],
        *(("reshape", 3, 2, 32518), ("linear", 0, 1, 186758), ("convolution", 1, 2, 229)),
    ),
    "a size that divides by zero within its bounds": graph(
        [((2,), "int32", False, ()), ((4, 2, 2), "int64", False, (0,))],
        *(("linear", 0, 4, 425), ("shuffle", 0, 2, 616), ("binary", 0, 0, 31575), ("with_scalar", 0, 5, 421)),
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found_graphs(name):
    judge([FOUND[name]])


def unjudged(batch):
    try:
        judge(batch)
    except NotOurs:
        return 1 if len(batch) == 1 else sum(unjudged([description]) for description in batch)
    return 0


@pytest.mark.parametrize("seed", [1, 2])
def test_random_graphs(seed):
    drawn = draw(seed, 24)
    assert len(drawn) == 24
    # About one graph in a hundred fails on ExecuTorch without us.
    assert sum(map(unjudged, batches(drawn))) <= 1


def test_a_planted_fault_is_found(monkeypatch):
    config = CONFIGS[aten.permute_copy.default]
    wrong = dataclasses.replace(config, visitor=lambda x, dims: add(config.visitor(x, dims), 1e-3))
    monkeypatch.setitem(CONFIGS, aten.permute_copy.default, wrong)
    with pytest.raises(AssertionError, match="not close"):
        for batch in batches(draw(0, 24)):
            with contextlib.suppress(NotOurs):
                judge(batch)


def test_a_failing_graph_shrinks(monkeypatch):
    def convolves(description):
        return any(name == "convolution" for name, *_ in description.steps)

    monkeypatch.setattr(campaign, "verdict", lambda batch: ("fault" if convolves(batch[0]) else "right", ""))
    failing = max(filter(convolves, draw(0, 24)), key=lambda description: len(description.steps))
    smallest = campaign.shrunk(0, 24, failing)
    assert convolves(smallest)
    assert len(smallest.steps) == 2 < len(failing.steps)
