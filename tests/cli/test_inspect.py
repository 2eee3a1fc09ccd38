import collections

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from tests.cli import models
from xnnlower import tools


def test_lists_nodes_shapes_and_weights_by_size(xnnlower, files):
    report = xnnlower("inspect", files / "cnn.pte", "--json").json
    (method,) = report["methods"]
    assert method["inputs"] == [{"name": "input", "dtype": "float32", "shape": [2, 3, 8, 8], "dynamic": False}]
    (convolution,) = (node for node in method["delegates"][0]["nodes"] if node["kind"] == "Conv2d")
    assert convolution["output_shapes"] == [[2, 6, 6, 8]]
    assert [(weight["bytes"], weight["module"]) for weight in report["weights"][:2]] == [(864, "0"), (128, "5")]


def test_shows_bounds_and_what_is_outside(xnnlower, files):
    assert "forward(left: float32 up to [6, 4], times: 3, " in xnnlower("inspect", files / "difference.pte").stdout
    assert "2 delegates. Outside: 1 aten::erf.out" in xnnlower("inspect", files / "error_function.pte").stdout


def test_stock_partitioners_file(xnnlower, tmp_path):
    edge = to_edge_transform_and_lower(torch.export.export(*models.cnn()), partitioner=[StockPartitioner()])
    (tmp_path / "stock.pte").write_bytes(edge.to_executorch().buffer)
    listing = xnnlower("inspect", "stock.pte").stdout
    assert "1 Conv2d" in listing and "8x3x3x3" in listing
    assert "does not record modules" in xnnlower("profile", "stock.pte").stderr


def test_names_stay_text_in_the_terminal(xnnlower, tmp_path):
    name = "[bold]a[/red]:smile:\x1b[2J"
    module = nn.Sequential(collections.OrderedDict({name: nn.Linear(4, 4)})).eval()
    tools.lower((module, torch.randn(1, 4)), tmp_path / "[red]x.pte", check=False)
    for command in ("inspect", "profile"):
        printed = xnnlower(command, "[red]x.pte").stdout
        assert printed.startswith("[red]x.pte") and r"[bold]a[/red]:smile:\x1b[2J" in printed


def test_says_what_a_file_was_made_for(xnnlower, files):
    assert xnnlower("lower", files / "cnn.pt2", "-o", "phone.pte", "--target", "armv8.2", "--no-check").status == 0
    assert "for the target armv8.2" in xnnlower("inspect", "phone.pte").stdout
    assert tools.inspect(files / "cnn.pte").methods[0].delegates[0].target == "any"


@pytest.mark.parametrize("command", ["lower", "explain", "verify", "bench"])
def test_unknown_target_lists_the_names(xnnlower, command):
    assert "armv8.6" in xnnlower(command, "model.pt2", "--target", "pixel").error
    with pytest.raises(tools.ToolError, match=r"armv8\.6"):
        getattr(tools, command)("model.pt2", *["out.pte"][: command == "lower"], target="pixel")
