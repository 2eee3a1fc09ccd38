"""What is done for older releases, on the installed one. `make test-runtimes` runs such files on those releases."""

import collections

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.lowering import Model, check, each
from xnnlower import tools
from xnnlower.serialization.graph import BINARY
from xnnlower.serialization.requirements import oldest_runtime


def test_runtime_1_0_gets_waves_and_copies_composed():
    angles = torch.cat([torch.linspace(-7, 7, 999), torch.linspace(-1e6, 1e6, 999), torch.tensor([0, 1e-20])])
    model = each(torch.sin, torch.cos, torch.cos, torch.clone)
    assert oldest_runtime(check(model, angles).graphs)[0] == "1.1"
    assert oldest_runtime(check(model, angles, runtime="1.0", tolerance=2e-6).graphs) == ("1.0", "")


@pytest.mark.parametrize(
    ("options", "filter", "activations"),
    [
        ({}, "FP32", "FP16"),
        ({"runtime": "1.5"}, "FP16", "FP16"),
        ({"runtime": "1.1"}, "FP32", "FP32"),
        ({"runtime": "1.1", "target": "armv8.2"}, "FP32", "FP16"),
    ],
)
def test_float16_convolutions_take_the_form_that_the_runtime_loads(options, filter, activations):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 64, 1)).half()
    lowered = check(model, torch.randn(1, 4, 6, 6).half(), tolerance=1e-2, **options)
    assert (lowered.datatypes("Conv2d", 1), lowered.datatypes("Conv2d")) == ({filter}, {activations})
    assert lowered.datatypes("FullyConnected", 1) <= {"FP16"}


def operands_that_could_be_overwritten(graph):
    """With one row, those that are as large as their result. XNNPACK takes the first that has no other reader."""
    readers = collections.Counter(value for node in graph.nodes for value in set(node.inputs))
    internal = {value for value, count in readers.items() if count == 1} - {
        *graph.inputs.values(),
        *graph.outputs.values(),
    }
    for node in graph.nodes:
        if node.op in BINARY and node.outputs[0] in internal:
            result = graph.values[node.outputs[0]].dims
            sizes = [graph.values[value].dims for value in node.inputs if value in internal]
            first = next((dims for dims in sizes if dims[-1:] == result[-1:]), result)
            yield from [first] * (first != result)


@pytest.mark.parametrize(("runtime", "count"), [(None, 0), ("1.5", 2)])
def test_no_result_can_overwrite_a_broadcast_operand(runtime, count):
    model = Model(lambda m, x: (m.a / x.exp()).tanh() + (x - m.b).tanh(), a=torch.rand(8), b=torch.rand(8))
    dynamic, others = [{0: Dim("rows", min=1, max=9)}], [(torch.rand(1, 8),), (torch.rand(9, 8),)]
    (graph,) = check(model, torch.rand(6, 8), dynamic=dynamic, others=others, runtime=runtime).graphs
    assert len(list(operands_that_could_be_overwritten(graph))) == count


def test_transposed_convolution_narrower_than_its_stride():
    dynamic, others = [{3: Dim("width", min=1, max=5)}], [(torch.randn(1, 4, 1, 1),)]
    lowered = check(nn.ConvTranspose2d(4, 4, 8, 8, 3), torch.randn(1, 4, 1, 3), dynamic=dynamic, others=others)
    assert lowered.ops["StaticConstantPad"] == 2


def test_reports_name_the_runtime_and_the_libraries(tmp_path):
    model = Model(lambda x: x.sin().erf()), torch.randn(4)
    needs = tools.lower(model, tmp_path / "out.pte", check=False).explanation.requirements
    assert (needs.runtime, needs.runtime_reason) == ("1.1", "the node Sin")
    assert needs.ios == ["executorch", "backend_xnnpack", "kernels_optimized"]
    assert tools.inspect(tmp_path / "out.pte").requirements == needs
    assert tools.explain(model, runtime="1.0").requirements.runtime == "1.0"
    with pytest.raises(tools.ToolError, match="an ExecuTorch version"):
        tools.explain(model, runtime="0.7")
