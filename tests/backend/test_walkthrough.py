"""docs/architecture.md prints one model before and after the stages. `EXPECTTEST_ACCEPT=1` writes that afresh."""

import dataclasses
import os
import re
from pathlib import Path

import torch
from torch import nn

from tests.lowering import check
from xnnlower.backend.ir.printing import listing
from xnnlower.backend.passes import stages

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


class Example(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 4, stride=4).half()

    def forward(self, x):
        return self.conv(x).view(2, 64).softmax(0) * 255


def test_the_page_shows_what_the_stages_make(monkeypatch):
    listings = []

    def printing(stage):
        def run(outputs, job):
            results = stage.run(outputs, job)
            listings.extend(
                [listing(outputs)] * (stage.name == "read") + [listing(results)] * (stage.name == "legalize")
            )
            return results

        return dataclasses.replace(stage, run=run)

    monkeypatch.setattr(stages, "STAGES", list(map(printing, stages.STAGES)))
    check(Example(), torch.randn(1, 3, 32, 32).half(), tolerance=3e-3)
    block = re.compile(r"(?<=```llvm\n).*?(?=\n```)", re.DOTALL)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        fresh = iter(listings)
        PAGE.write_text(block.sub(lambda _: next(fresh), PAGE.read_text()))
    assert block.findall(PAGE.read_text()) == listings
    assert [stage.name for stage in stages.STAGES if stage.postcondition not in PAGE.read_text()] == []
