import inspect

import torch
from torch import nn

from tests.cli import models
from xnnlower import tools


def line_of(code):
    lines = inspect.getsource(models).splitlines()
    return f"{models.__file__}:{next(number for number, line in enumerate(lines, 1) if code in line)}"


def test_names_both_lines_and_says_which_will_not_load(xnnlower):
    outcome = xnnlower("explain", "tests.cli.models:unloadable")
    _, median, erf, ending = outcome.stdout.split("\n\n")
    assert line_of("bent.median") in median and "will not load" in median and "Rewrite it" in median
    assert line_of("bent = x.sin().erf") in erf and "will not load" not in erf
    assert "0x14" in ending
    assert outcome.status == 0


def test_strict_fails_only_if_something_is_outside(xnnlower, files):
    assert xnnlower("explain", files / "cnn.pt2", "--strict").status == 0
    outcome = xnnlower("explain", "tests.cli.models:error_function", "--strict", "--json")
    assert outcome.status == 1
    assert [(group["op"], group["has_kernel"]) for group in outcome.json["refusals"]] == [("aten.erf.default", True)]


def test_shares_count_operators_and_flops():
    report = tools.explain((nn.Sequential(nn.Linear(10, 20), models.ErrorFunction()).eval(), torch.randn(3, 10)))
    assert (report.delegates, report.operators, report.delegated_operators) == (2, 4, 3)
    assert (report.flops, report.delegated_flops) == (2 * 3 * 10 * 20, 2 * 3 * 10 * 20)


@torch.library.custom_op("cli_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


def test_custom_operator_has_no_kernel():
    class Custom(nn.Module):
        def forward(self, x):
            return double(x.sin())

    report = tools.explain((Custom().eval(), torch.randn(3)))
    assert report.missing_kernels == ["cli_tests::double"]
    assert [group.has_kernel for group in report.refusals] == [False]


def test_operators_inside_branches_are_counted():
    class Branching(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.sin().erf(), lambda x: x.cos(), (x,))

    report = tools.explain((Branching().eval(), torch.randn(3)))
    assert (report.operators, report.delegated_operators) == (5, 4) and not report.fully_delegated


def test_flops_of_convolutions_and_attention_at_the_examples_size():
    class Layers(nn.Conv1d):
        def forward(self, x):
            heads = super().forward(x).mT[:, None]
            return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    length = torch.export.Dim("length", min=4, max=32)
    program = torch.export.export(Layers(2, 4, 3).eval(), (torch.randn(1, 2, 10),), dynamic_shapes=({2: length},))
    assert tools.explain(program).flops == 2 * (8 * 4 * 2 * 3) + 2 * 2 * (8 * 8 * 4)
