import copy
import dataclasses
import subprocess
import sys

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from torch import nn
from torch.nn import functional as F

import xnnlower
from tests.lowering import Model, assert_matches, check, export, load_stock, lower, summarize
from xnnlower import XnnpackPartitioner
from xnnlower.backend.operators.registry import CONFIGS, aten


def test_parallel_branches_share_delegates():
    def model(x):
        return x.sigmoid().atan().tanh() + x.exp().erf().relu() + x.atan().abs()

    check(model, torch.randn(4), outside=["atan", "erf"], delegates=2)


def test_no_delegate_only_passes_a_tensor_through():
    def model(x):
        return x.view(2, 6).erf().view(12).atan().tanh() + x.relu()

    check(model, torch.randn(12), outside=["atan", "erf", "view_copy"])


def test_mask_logic_alone_stays_outside_and_decomposes():
    mask = torch.rand(6) > 0.5
    assert check(lambda mask: (~mask.roll(2)).long(), mask, outside=None, delegates=0).outside


def test_repeated_passed_through_and_constant_outputs():
    def model(x, unused):
        y = x.relu()
        return y, y, y.clone(), x.clone(), x, torch.ones_like(x), y.sum()

    check(model, torch.randn(2, 3), torch.randn(1))


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.randn(0, 3), "empty"),
        (torch.randn(3).double(), "float64"),
        (torch.randn([2] * 7), "more than 6 axes"),
        (torch.arange(3), "int64"),
    ],
)
def test_declined_everywhere(x, reason):
    (refusal,) = check(lambda x: x + x, x, outside=["add"], delegates=0).report
    assert reason in refusal.reason


@pytest.mark.parametrize("other", [torch.randn([2] * 7), torch.randn(3, 3, 2).double()])
def test_a_refused_operator_does_not_decompose_into_a_preserved_one(other):
    weight = torch.randn(3, 2).to(other.dtype)
    lowered = check(lambda x, y: (x @ x, F.linear(y, weight)), torch.randn(3, 3), other, outside=None)
    assert "aten.matmul.default" not in lowered.outside


def test_a_size_that_depends_on_the_data_is_delegated_without_respelling_too():
    x = torch.randn(9)
    check(lambda x: x.tanh()[x > 0].relu(), x, others=[(x.abs(),)], outside=["index"], delegates=2, flow="to_backend")


def test_an_empty_weight_is_not_the_only_one_left_outside():
    model = Model(lambda m, x: m.layer(torch.cat([x, m.empty.erf()])), empty=torch.ones(0, 3), layer=nn.Linear(3, 3))
    check(model, torch.rand(2, 3), outside=None)


def test_no_delegate_reads_a_layout_that_executorch_changes_later():
    x = torch.randn(2, 3, 8, 10).contiguous(memory_format=torch.channels_last)
    configs = [torch.ops.aten.tanh.default]
    check(
        lambda x: torch.nn.functional.avg_pool2d(x.tanh(), 2).tanh(), x, outside=["avg_pool2d", "tanh"], configs=configs
    )


class ErrorFunction(nn.Module):
    def forward(self, x):
        return x.relu().erf()


def test_report_names_op_line_and_reason():
    (refusal,) = lower(export(nn.Sequential(ErrorFunction()), [torch.randn(3)])).report
    assert (refusal.op, refusal.module, refusal.code) == ("aten.erf.default", "0", "return x.relu().erf()")
    assert refusal.source == f"{__file__}:{ErrorFunction.forward.__code__.co_firstlineno + 1}"
    assert "no node" in refusal.reason


def test_several_methods_share_weights_and_one_report():
    layer, x = nn.Linear(128, 128), torch.randn(2, 128)
    models = {
        "a": Model(lambda m, x: m.layer(x).atan(), layer=layer),
        "b": Model(lambda m, x: m.layer(x.erf()), layer=layer),
    }
    partitioner = XnnpackPartitioner()
    for _ in range(2):
        programs = {name: export(model, [x]) for name, model in models.items()}
        pte = to_edge_transform_and_lower(programs, partitioner=[partitioner]).to_executorch().buffer
        assert [refusal.op for refusal in partitioner.report] == ["aten.atan.default", "aten.erf.default"]
    assert len(pte) < 1.2 * layer.weight.nbytes
    for name, model in models.items():
        assert_matches(load_stock(pte, name)(x), model(x).detach())


def test_warns_when_nothing_is_delegated():
    with pytest.warns(UserWarning, match="delegated nothing.*atan"):
        to_edge(export(torch.atan, [torch.randn(3)])).to_backend(XnnpackPartitioner())


@pytest.mark.parametrize("stock_first", [False, True])
def test_in_a_list_with_the_stock_partitioner(stock_first):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()).eval(), torch.randn(2, 4)
    ours = XnnpackPartitioner() if stock_first else XnnpackPartitioner(configs=[aten.native_layer_norm.default])
    partitioners = [StockPartitioner(), ours] if stock_first else [ours, StockPartitioner()]
    lowered = summarize(to_edge_transform_and_lower(export(model, [x]), partitioner=partitioners))
    assert (len(lowered.graphs), lowered.outside) == (3, [])
    assert_matches(load_stock(lowered.pte)(x), model(x).detach())


def test_single_program_entry_point():
    edge = to_edge(export(nn.Linear(3, 3), [torch.randn(1, 3)])).exported_program()
    assert "executorch_call_delegate" in str(to_backend(edge, XnnpackPartitioner()).graph)


SCRIPT = """
import hashlib, importlib, logging, sys, torch
from executorch.exir import to_edge_transform_and_lower
handlers = list(logging.root.handlers)
modules = {}
for name in sys.argv[1:]:
    modules[name] = importlib.import_module(name).XnnpackPartitioner
    if list(modules) == ["xnnlower"]:
        assert "executorch.backends.xnnpack" not in sys.modules and logging.root.handlers == handlers
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
program = torch.export.export(model, (torch.ones(3, 1, 8),))
for name in sorted(modules):
    edge = to_edge_transform_and_lower(program, partitioner=[modules[name]()])
    calls = str(edge.exported_program().graph).count("executorch_call_delegate](")
    print(calls, hashlib.sha256(edge.to_executorch().buffer).hexdigest() if name == "xnnlower" else "")
"""


def test_either_import_order_gives_the_same_bytes():
    names = ["xnnlower", StockPartitioner.__module__]
    first, second = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT, *order], capture_output=True, text=True, check=True
        ).stdout.split()
        for order in (names, names[::-1])
    )
    assert first == second
    assert int(first[0]) > 1 == int(first[1])


def test_the_callers_program_is_unchanged():
    program = export(
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.AdaptiveMaxPool2d(2)).eval(), [torch.randn(1, 2, 5, 5)]
    )
    text, weights = str(program), copy.deepcopy(program.state_dict)
    assert lower(program).pte == lower(program).pte
    assert str(program) == text
    torch.testing.assert_close(program.state_dict, weights, rtol=0, atol=0)


def test_source_map_can_be_left_out():
    program = export(nn.Sequential(ErrorFunction()), [torch.randn(3)])
    (source,) = lower(program).graphs[0].sources.values()
    assert source.line.startswith("test_partitioner.py:")
    assert not lower(program, source_map=False).graphs[0].sources


def test_safety_net_declines_a_node_whose_visitor_raises(monkeypatch):
    broken = dataclasses.replace(CONFIGS[aten.tanh.default], visitor=lambda x: 1 / 0)
    monkeypatch.setitem(CONFIGS, aten.tanh.default, broken)
    with pytest.warns(xnnlower.InternalErrorWarning, match="report"):
        lowered = check(lambda x: F.relu(x.tanh()), torch.randn(3), outside=["tanh"])
    assert "ZeroDivisionError" in lowered.report[0].reason


def test_unsupported_executorch_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.4.1")
    with pytest.raises(ImportError, match=r"1\.4\.1 is installed"):
        _ = xnnlower.XnnpackPartitioner
