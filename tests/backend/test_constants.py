import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, assert_matches, check, export, load_stock, lower

FLOWS = ["transform", "to_backend"]


@pytest.mark.parametrize("flow", FLOWS)
def test_any_operator_on_constants_is_folded(flow):
    def model(m, x):
        return x * m.table.cumsum(0).erf() + F.embedding(torch.arange(4) % 3, m.table) + m.table.argmax(1, True)

    check(Model(model, table=torch.randn(4, 6)), torch.randn(4, 6), flow=flow)


@pytest.mark.parametrize(
    "large",
    [
        lambda m: m.row.expand(600, 600),
        lambda m: m.row.repeat(600, 1),
        lambda m: m.row[:, None] * m.row,
        lambda m: torch.full((600, 600), 2.0),
        lambda m: torch.full((600, 600), -1e4).triu(1),
        lambda m: (torch.arange(600)[:, None] - torch.arange(600)).abs() < 9,
    ],
)
def test_folding_does_not_blow_up_the_file(large):
    model = Model(lambda m, x: x + large(m), row=torch.randn(600))
    assert len(check(model, torch.randn(600, 1)).pte) < 30_000


@pytest.mark.parametrize("flow", FLOWS)
def test_a_shared_weight_is_stored_once(flow):
    def model(m, x):
        hidden = F.linear(x, m.weight) * 0.5
        return F.linear(hidden.tanh(), m.weight, m.bias) * m.bias + hidden @ m.weight

    weight = torch.randn(128, 128) / 8
    lowered = check(Model(model, weight=weight, bias=torch.randn(128)), torch.randn(2, 128), flow=flow)
    assert len(lowered.pte) < 1.2 * weight.nbytes


def test_a_weight_shared_by_two_delegates_is_stored_once():
    layer = nn.Linear(128, 128)
    model = Model(lambda m, x: m.layer((m.layer(x) * 3).atan()), layer=layer)
    lowered = check(model, torch.randn(2, 128), outside=["atan"], delegates=2)
    assert len(lowered.pte) < 1.2 * layer.weight.nbytes


def test_a_constant_in_a_list_can_be_shared_with_the_outside():
    model = Model(lambda m, x: torch.cat([m.row, torch.cat([m.row, x]).atan()]), row=torch.randn(3))
    check(model, torch.randn(3), outside=["atan"], delegates=2)


def test_a_mutated_buffer_is_not_folded():
    def accumulate(m, x):
        m.total.add_(x)
        return m.total * 2 + 1

    x = torch.randn(4)
    run = load_stock(lower(export(Model(accumulate, total=torch.zeros(4)), [x])).pte)
    # ExecuTorch leaves a mutated buffer uninitialized, so only the change from call to call is defined.
    first, second = run(x)[0].clone(), run(x)[0]
    assert_matches([second - first], [2 * x], 1e-4)


def test_a_random_operator_is_not_folded():
    lowered = lower(export(lambda x: x + torch.rand(64), [torch.zeros(64)]))
    run = load_stock(lowered.pte)
    assert len(lowered.graphs) == 1
    assert not torch.equal(run(torch.zeros(64))[0].clone(), run(torch.zeros(64))[0])


def test_constants_do_not_depend_on_the_input_that_seeds_them():
    model = Model(lambda m, x: x + m.shift, shift=torch.randn(4))
    check(model, torch.tensor([torch.nan, torch.inf, 0.0, 1.0]))
