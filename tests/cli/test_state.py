"""State as an app meets it: on a Module that gives each method memory of its own, and on memory that is not zeroed."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.lowering import assert_matches
from xnnlower import tools
from xnnlower.stock import runtime as stock_runtime

pytestmark = pytest.mark.usefixtures("one_process")


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.write, self.read = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("memory", torch.zeros(64, 32))
        self.register_buffer("gain", torch.linspace(1, 2, 32))
        self.register_buffer("calls", torch.zeros(1))
        self.eval().requires_grad_(False)

    def store(self, x):
        self.memory.copy_(self.write(x))
        self.gain[:4].mul_(-1)

    def recall(self, query):
        self.calls.add_(1)
        return functional.linear(self.read(query) * self.gain, self.memory) + self.calls

    def methods(self):
        return {"store": (self.store, torch.randn(64, 32)), "recall": (self.recall, torch.randn(2, 32))}


def test_passed_state_is_right_on_a_plain_module(xnnlower):
    model = Memory()
    report = tools.lower(model.methods(), "m.pte", state="passed")
    assert (report.notes, report.verification.allowances) == ([], [])
    store, recall, initial = (
        tools.inspect("m.pte", method=name).methods[0] for name in (*model.methods(), "initial_state")
    )
    assert [each.name for each in store.inputs] == ["x", "state_gain"]  # It overwrites the memory unread.
    assert [each.name for each in recall.inputs] == ["query", "state_gain", "state_memory"]
    assert (
        [each.name for each in initial.outputs]
        == [each.name for each in store.outputs[1:]]
        == ["state_gain", "state_memory"]
    )
    assert "share_memory_arenas" not in xnnlower("inspect", "m.pte").stdout
    module = stock_runtime.load_module("m.pte")
    gain, memory = module.run_method("initial_state", [])
    for _ in range(3):
        x, query = torch.randn(64, 32), torch.randn(2, 32)
        assert_matches(module.run_method("recall", [query, gain, memory]), model.recall(query))
        _, gain, memory = module.run_method("store", [x, gain])
        model.store(x)
    # Results that still lie in the method's own memory.
    x = torch.randn(64, 32)
    for _ in range(2):
        _, gain, memory = module.run_method("store", [x, gain], clone_outputs=False)
        model.store(x)
    assert_matches([gain, memory], [model.gain, model.memory])
    assert tools.verify(Memory().methods(), "m.pte", method="recall").passed
    assert list(tools.run("m.pte", method="initial_state").arrays) == ["state_gain", "state_memory"]


@pytest.mark.parametrize("quantize", [None, "static"])
def test_shared_state_is_said_and_never_taken_for_a_weight(xnnlower, quantize):
    model = Memory()
    data = {"store": torch.randn(8, 64, 32), "recall": torch.randn(8, 2, 32)} if quantize else None
    report = tools.lower(model.methods(), "m.pte", quantize=quantize, calibration=data)
    for said in (" ".join(report.notes), xnnlower("inspect", "m.pte").stdout):
        assert "buffers gain, memory," in said and "share_memory_arenas" in said and "Android" in said
    assert "shared memory" in [each.name for each in report.verification.allowances] and not report.warnings
    program = stock_runtime.load_program("m.pte")
    store, recall = (program.load_method(name) for name in ("store", "recall"))
    x, query = torch.randn(64, 32), torch.randn(2, 32)
    store([x]), model.store(x)
    expected = model.recall(query)
    assert (recall([query])[0] - expected).norm() < (0.1 if quantize else 1e-5) * expected.norm()


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4096, 64))
        self.register_buffer("seen", torch.zeros(2000, dtype=torch.int64))

    def forward(self, x):
        self.rows.copy_(torch.cat([self.rows[1:], x]))
        self.seen.add_(1)
        return torch.cond(x.sum() > 0, torch.neg, torch.abs, (self.rows.sum(0),)), self.seen.sum()


def test_zeros_take_no_room_and_start_as_zeros_on_used_memory(tmp_path):
    report = tools.lower((History().eval(), torch.randn(1, 64)), tmp_path / "m.pte")
    assert report.bytes < 16_000
    program = stock_runtime.load_program(tmp_path / "m.pte")
    for _ in range(2):  # The second load gets the memory of the first.
        method, model = program.load_method("forward"), History()
        for x in np.float32([1, -3, 1]):
            assert_matches(method([torch.full((1, 64), x)]), model(torch.full((1, 64), x)))
