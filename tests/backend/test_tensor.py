"""The layout tensor, held against torch's own views. Its nodes are evaluated on constants, so nothing is exported."""

import random

import pytest
import torch

from xnnlower.backend.builder.elementwise import as_tensor
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.graph import Node, evaluate, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.serialization.graph import Op


def ops(node):
    return [step.op for step in in_order([node]) if step.inputs]


def image():
    """NCHW over NHWC memory."""
    return Tensor.of(Node(Virtual.INPUT, (), (2, 4, 6, 8), 0)).permute((0, 3, 1, 2))


def random_view(draw, tensor, expected):
    shape = list(expected.shape)
    match draw.randrange(4):
        case 0:
            order = draw.sample(range(len(shape)), len(shape))
            return tensor.permute(order), expected.permute(order)
        case 1 if len(shape) < 5:
            axis = draw.randrange(len(shape))
            wider = [*shape[:axis], draw.choice([1, 2, 3]), *shape[axis:]]
            return tensor.unsqueeze(axis).expand(wider), expected.unsqueeze(axis).expand(wider)
    factors, rest = [], expected.numel()
    for _ in range(draw.randint(0, 4)):
        factors.append(draw.choice([n for n in range(1, 13) if rest % n == 0]))
        rest //= factors[-1]
    return tensor.reshape([*factors, rest]), expected.reshape([*factors, rest])


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_give_torchs_elements(seed):
    draw = random.Random(seed)
    for _ in range(100):
        expected = torch.arange(144.0).reshape(2, 3, 4, 6)
        tensor = as_tensor(expected)
        for _ in range(draw.randint(1, 6)):
            tensor, expected = random_view(draw, tensor, expected)
        assert torch.equal(evaluate(tensor.contiguous()).real(), expected)


def test_views_make_no_node():
    x = image()
    assert x.reshape((2, 2, 4, 24)).permute((3, 0, 2, 1)).unsqueeze(0).expand((5, 24, 2, 4, 2)).node is x.node


def test_views_that_cancel_cost_nothing():
    x = image()
    assert x.reshape((2, 8, 24)).permute((0, 2, 1)).reshape((2, 4, 6, 8)).contiguous() is x.node


def test_a_chain_of_views_costs_one_transpose():
    shuffled = image().reshape((2, 2, 4, 4, 6)).permute((0, 2, 1, 3, 4)).reshape((2, 8, 4, 6))
    assert ops(shuffled.contiguous()).count(Op.StaticTranspose) == 1


def test_memory_order():
    assert image().memory_order() == [0, 2, 3, 1]


def test_restored_undoes_stored():
    expected, groups = torch.arange(24.0).reshape(2, 3, 4), [[2, 0], [], [1]]
    node = as_tensor(expected).stored(groups)
    assert node.shape == (8, 1, 3)
    assert torch.equal(evaluate(Tensor.restored(node, groups, (2, 3, 4)).contiguous()).real(), expected)
