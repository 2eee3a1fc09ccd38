import contextlib
import dataclasses

import pytest

from tests.differential.campaign import batches, draw
from tests.differential.judging import NotOurs, judge
from xnnlower.backend.builder.elementwise import add
from xnnlower.backend.operators.registry import CONFIGS, aten


@pytest.mark.parametrize("seed", [0, 1])
def test_random_graphs(seed):
    judged = 0
    for batch in batches(draw(seed, 24)):
        with contextlib.suppress(NotOurs):
            judge(batch)
            judged += len(batch)
    assert judged >= 12


def test_a_planted_fault_is_found(monkeypatch):
    config = CONFIGS[aten.permute_copy.default]
    wrong = dataclasses.replace(config, visitor=lambda x, dims: add(config.visitor(x, dims), 1e-3))
    monkeypatch.setitem(CONFIGS, aten.permute_copy.default, wrong)
    with pytest.raises(AssertionError, match="not close"):
        for batch in batches(draw(0, 24)):
            with contextlib.suppress(NotOurs):
                judge(batch)
