"""The stages' contracts, and the safety net under them. Every other lowering test checks the postconditions too."""

import dataclasses
import json

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from tests.lowering import check, export
from xnnlower import InternalErrorWarning, XnnpackPartitioner
from xnnlower.backend import target
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import substitute
from xnnlower.backend.ir.kinds import HALF
from xnnlower.backend.passes import stages
from xnnlower.backend.passes.choose import choosing
from xnnlower.serialization.graph import Op

OPTIONAL = [stage.name for stage in stages.STAGES if stage.is_optional]


class Everything(nn.Module):
    """Gives each stage something to do."""

    def __init__(self):
        super().__init__()
        self.wide, self.half_linear = nn.Conv2d(4, 4, 7, padding=3, groups=4), nn.Linear(8, 8).half()
        self.heavy = nn.Conv2d(4, 128, 3, padding=1)

    def forward(self, x):
        y = self.wide(x * 1.0)[:, torch.tensor([2, 0])]
        return (y.softmax(1) + 1).rsqrt(), self.half_linear(x.half()).float().tanh(), self.heavy(x)


def check_everything(**options):
    return check(Everything(), torch.randn(1, 4, 8, 8), tolerance=2e-3, **options)


def replace(monkeypatch, name, run):
    changed = [dataclasses.replace(stage, run=run) if stage.name == name else stage for stage in stages.STAGES]
    monkeypatch.setattr(stages, "STAGES", changed)


def failing(outputs, job):
    raise ZeroDivisionError("planted")


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_stage_that_raises_is_left_out(name, monkeypatch):
    replace(monkeypatch, name, failing)
    with pytest.warns(InternalErrorWarning, match=f"without {name},.*ZeroDivisionError: planted"):
        check_everything()


def test_all_optional_stages_can_fail_at_once(monkeypatch):
    for name in OPTIONAL:
        replace(monkeypatch, name, failing)
    with pytest.warns(InternalErrorWarning, match=", ".join(OPTIONAL)):
        check_everything()


@pytest.mark.parametrize(
    "stage", [x for x in stages.STAGES if x.breaks_it and x.name != "precision"], ids=lambda stage: stage.name
)
def test_a_postcondition_fails_if_its_stage_does_nothing(stage, monkeypatch):
    replace(monkeypatch, stage.name, lambda outputs, job: list(outputs))
    with pytest.raises((InternalErrorWarning, AssertionError), match="breaks the postcondition"):
        check_everything()


def test_float16_before_a_logarithm_breaks_the_postcondition(monkeypatch):
    replace(
        monkeypatch, "precision", lambda outputs, job: substitute(outputs, lambda node, _: node.but(precision=HALF))
    )
    with pytest.raises(InternalErrorWarning, match="breaks the postcondition: No node is to run in float16"):
        check(lambda x: x.sigmoid().log(), torch.randn(8))


def test_winograd_before_a_norm_breaks_the_postcondition(monkeypatch):
    monkeypatch.setattr(choosing, "_choose", lambda timings, *limits: dict.fromkeys(timings, "winograd 2"))
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.LayerNorm(16))
    with pytest.raises(InternalErrorWarning, match="breaks the postcondition: Every heavy layer"):
        check(model, torch.randn(1, 32, 16, 16))


def wrong_shape(node, original):
    """Of the right rank."""
    longer = nodes.pad_axis(node.source, 0, 1, 0) if node.op is Op.Tanh else None
    return node.reading(longer) if longer else node


def wrong_flags(node, original):
    return node.but(flags=0x100) if node.op is Op.Tanh else node


@pytest.mark.parametrize(("damage", "message"), [(wrong_shape, "another shape"), (wrong_flags, "flags")])
def test_a_result_that_the_verifier_rejects_is_left_out(damage, message, monkeypatch):
    original = next(stage.run for stage in stages.STAGES if stage.name == "split")
    replace(monkeypatch, "split", lambda outputs, job: substitute(original(outputs, job), damage))
    with pytest.warns(InternalErrorWarning, match=f"without split,.*{message}"):
        check_everything()


def test_the_warning_as_an_error_has_the_traceback(monkeypatch):
    replace(monkeypatch, "kernels", failing)
    with pytest.raises(InternalErrorWarning) as caught:
        check_everything()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_every_stage_sees_the_context(monkeypatch):
    seen = []
    for stage in list(stages.STAGES):
        replace(monkeypatch, stage.name, lambda x, job, run=stage.run: seen.append(job.context) or run(x, job))
    check_everything(target="armv8.6", source_map=False)
    assert [(each.target.cpu, each.options.source_map) for each in seen] == [("armv8.6", False)] * len(stages.STAGES)


def test_the_file_names_the_cpu_and_no_folder(tmp_path):
    partitioner = XnnpackPartitioner(target="host", tune=True, tuning_cache=tmp_path / "tuning.json")
    edge = to_edge_transform_and_lower(export(torch.tanh, [torch.ones(2)]), partitioner=[partitioner])
    (spec,) = edge.exported_program().graph_module.lowered_module_0.compile_specs
    assert json.loads(spec.value)["target"]["cpu"] in set(target.TARGET_NAMES) - {"host"}
    assert tmp_path.name.encode() not in edge.to_executorch().buffer


@pytest.mark.parametrize(
    ("machine", "flags", "cpu"),
    [
        ("x86_64", ["avx2", "avx512f"], "avx512"),
        ("AMD64", ["avx", "avx2"], "avx2"),
        ("x86_64", ["sse2"], "any"),
        ("aarch64", ["asimd"], "armv8"),
        ("aarch64", ["asimddp", "i8mm"], "armv8.6"),
        ("arm64", [], "armv8.2"),
    ],
)
def test_host(machine, flags, cpu, monkeypatch):
    monkeypatch.setattr(target.platform, "machine", lambda: machine)
    monkeypatch.setattr(target.cpuinfo, "get_cpu_info", lambda: {"flags": flags})
    assert target._host.__wrapped__() == cpu


def test_an_unknown_target_lists_the_names():
    with pytest.raises(ValueError, match=r"any, armv8, armv8\.2, armv8\.6, armv9\.2, avx2, avx512, host, not 'arm'"):
        XnnpackPartitioner(target="arm")
