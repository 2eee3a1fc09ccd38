"""Layers inside branches and loops."""

import math

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from tests.lowering import Model, check, with_statistics


def frozen(function, **parts):
    return with_statistics(Model(function, **parts)).requires_grad_(False)


def test_branches_pack_their_weights_and_store_them_once():
    def model(m, x):
        return torch.cond(x.sum() > 0, lambda y: m.block(y), lambda y: m.linear(y).tanh(), [x]) * 2

    block = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
    model, x = frozen(model, block=block, linear=nn.Linear(4, 4)), torch.rand(1, 64, 4, 4)
    lowered = check(model, x, others=[(-x,)], outside=["cond"], delegates=4, target="armv9.2")
    assert (lowered.ops["Conv2d"], lowered.ops["BatchMatrixMultiply"]) == (1, 0)
    assert len(lowered.pte) < 1.2 * block[0].weight.nbytes


def test_a_branch_inside_a_branch_and_a_weight_that_is_read_outside_too():
    def model(m, x):
        def inner(y):
            return torch.cond(y.mean() > 1, lambda z: m.layer(z), lambda z: z * m.layer.bias.erf(), [y])

        return torch.cond(x.sum() > 0, inner, lambda y: y.tanh(), [m.layer(x)])

    x = torch.rand(2, 4)
    others = [(-x,), *((x * scale,) for scale in (100, 1e4))]
    check(frozen(model, layer=nn.Linear(4, 4)), x, others=others, outside=["cond", "erf"], delegates=None)


def test_a_recurrent_cell_in_a_scan_and_a_layer_in_a_map():
    def model(m, rows, state):
        def step(state, row):
            state = (m.reads(row) + m.keeps(state)).tanh()
            return state, state + state

        return *scan(step, state, rows), map_rows(lambda row: m.reads(row).relu(), rows)

    model = frozen(model, reads=nn.Linear(3, 5), keeps=nn.Linear(5, 5))
    check(model, torch.randn(6, 2, 3), torch.randn(2, 5), outside=["map_impl", "scan"], delegates=2)


def test_steps_and_nan_are_seen_across_a_branch():
    def model(x):
        roots = torch.cond(x.sum() > 0, lambda y: (y * y).sqrt(), lambda y: y + y, [x])
        most = torch.cond(x.sum() > 0, lambda y: y.amax(0), lambda y: y.amin(0), [x.masked_fill(x == 5, math.nan)])
        return roots.floor(), most

    check(model, torch.arange(200.0).view(20, 10), outside=["cond", "sqrt"], delegates=None, tolerance=0)


@pytest.mark.parametrize("flow", ["transform", "to_backend"])
def test_one_branch_does_not_overwrite_the_result_of_another(flow):
    def model(x):
        first = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]).tanh()
        return first + torch.cond(x.amax() > 0, torch.exp, torch.neg, [x]).tanh()

    lowered = check(model, torch.rand(50), outside=None, delegates=None, flow=flow)
    assert ("aten.tanh.default" in lowered.outside) == (flow == "to_backend")


def test_a_branch_packs_a_buffer_that_no_method_writes():
    def model(m, x):
        return torch.cond(x.sum() > 0, lambda y: y @ m.cache, lambda y: y.tanh(), [x])

    lowered = check(frozen(model, cache=torch.randn(4, 4)), torch.rand(2, 4), outside=["cond"], delegates=3)
    assert lowered.ops["FullyConnected"] and not lowered.ops["BatchMatrixMultiply"]


def test_a_body_that_views_what_it_is_given_reads_the_right_memory():
    def model(table, rows):
        table = table + 1

        def picked(row):
            return table.view(-1, 2).atan().sum(0) + row.reshape(2, 2).atan().sum(0)

        def step(state, row):
            return state.view(2, 1).atan().view(2) + picked(row), picked(row) * 2

        branch = torch.cond(rows.sum() > 0, lambda: table.flatten().atan(), lambda: table.view(-1).erf())
        return *scan(step, torch.ones(2), rows), map_rows(picked, rows), branch

    table, rows = torch.randn(3, 4), torch.randn(5, 4)
    check(model, table, rows, others=[(-table, -rows)], outside=None, delegates=None)
