import pytest

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.passes.rewriter import NotConverging, rewrite, rule
from xnnlower.serialization.graph import Op

X = Node(Virtual.INPUT, (), (4,), 0)


def chain(*ops, source=X):
    for op in ops:
        source = nodes.unary(op, source)
    return source


def ops(outputs):
    return [node.op for node in in_order(outputs) if node.inputs]


@rule(Op.Abs)
def abs_before_floor(node, readers):
    is_own = node.source.op is Op.Floor and readers.single(node.source)
    return chain(Op.Abs, Op.Floor, source=node.source.source) if is_own else None


def test_equal_nodes_merge():
    first, second = rewrite([chain(Op.Exp, Op.Sin), chain(Op.Exp, Op.Cos)], [])
    assert first.source is second.source


def test_the_old_graph_is_left_as_it_was():
    before = chain(Op.Floor, Op.Abs)
    assert ops(rewrite([before], [abs_before_floor])) == [Op.Abs, Op.Floor]
    assert ops([before]) == [Op.Floor, Op.Abs]


@pytest.mark.parametrize("other", [lambda floor: floor, lambda floor: chain(Op.Exp, source=floor)])
def test_a_rule_sees_other_readers_and_the_caller(other):
    floor = chain(Op.Floor)
    assert rewrite([chain(Op.Abs, source=floor), other(floor)], [abs_before_floor])[0].op is Op.Abs


def test_new_nodes_keep_the_origin():
    (result,) = rewrite([chain(Op.Floor, Op.Abs).but(origins=("here",))], [abs_before_floor])
    assert result.origins == result.source.origins == ("here",)


def test_a_chain_of_rewrites_may_be_longer_than_pythons_stack():
    assert ops(rewrite([chain(*[Op.Floor] * 3000, Op.Abs)], [abs_before_floor])) == [Op.Abs, *[Op.Floor] * 3000]


def test_rules_that_undo_each_other_are_named():
    @rule(Op.Sin)
    def there(node, readers):
        return node.but(op=Op.Cos)

    @rule(Op.Cos)
    def back(node, readers):
        return node.but(op=Op.Sin)

    with pytest.raises(NotConverging, match="back, there"):
        rewrite([chain(Op.Sin)], [there, back])


def test_a_rule_that_fires_in_every_sweep_is_named():
    @rule(Op.Sin)
    def grow(node, readers):
        is_old = node.source is not X and not readers.of(node.source)[1:] and readers.of(node.source)
        return chain(Op.Exp, Op.Sin, source=node.source) if is_old else None

    with pytest.raises(NotConverging, match="grow"):
        rewrite([chain(Op.Exp, Op.Sin)], [grow])


def test_a_rule_may_not_change_a_shape():
    @rule(Op.Sin)
    def cut(node, readers):
        return nodes.narrow(node.source, 0, 0, 2)

    with pytest.raises(AssertionError, match="cut"):
        rewrite([chain(Op.Sin)], [cut])
