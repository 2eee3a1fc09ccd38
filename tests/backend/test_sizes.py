import pytest
import torch
from torch.export import Dim

from tests.lowering import export
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir.sizes import always, divides, example, largest, shape_of


def values(function, *bounds):
    """The input and the result of a function of one tensor, whose axes have these bounds."""
    axes = {axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in enumerate(bounds)}
    graph = export(function, [torch.ones([low + 3 + i for i, (low, _) in enumerate(bounds)])], [axes]).graph
    return next(iter(graph.nodes)).meta["val"], graph.output_node().args[0][0].meta["val"]


def sizes(*bounds):
    return shape_of(values(torch.neg, *bounds)[0])


def test_spellings_of_one_size_are_equal():
    batch, length = sizes((2, 8), (2, 500))
    assert (length + 1) * batch - batch == length * batch
    assert length * batch // batch == length
    assert hash(length * batch // batch) == hash(length)
    assert (2 * length + 1) // 2 - length == 0
    assert batch != length != length + 1


def test_sizes_equal_what_torch_derives():
    x, y = values(lambda x: x[:, ::3].flatten(), (2, 8), (4, 500))
    batch, length = shape_of(x)
    assert shape_of(y) == (batch * ((length + 2) // 3),)
    assert (example(length), largest(batch * length)) == (8, 4000)


def test_one_bad_size_in_a_long_range_is_found():
    (length,) = sizes((2, 60_000))
    assert always(lambda n: n <= 60_000, length)
    assert not any(always(lambda n, bad=bad: n != bad, length) for bad in (2, 1501, 33_333, 59_999))


def test_one_bad_pair_is_found():
    assert not always(lambda h, w: (h, w) != (101, 37), *sizes((2, 200), (2, 200)))


@pytest.mark.parametrize("corner", [(2, 2, 5000), (2, 5000, 2), (5000, 2, 5000), (5000, 5000, 5000)])
def test_ranges_too_large_to_list_keep_their_corners(corner):
    assert not always(lambda *point: point != corner, *sizes(*[(2, 5000)] * 3))


def test_products_of_unbounded_sizes_do_not_overflow():
    a, b, c = sizes(*[(2, None)] * 3)
    assert divides(b, a * b * c)
    assert a * b * c // (a * c) == b


def test_no_guard_is_added():
    x, _ = values(torch.neg, (2, 30))
    guards = len(x.fake_mode.shape_env.guards)
    assert not divides(2, *shape_of(x))
    assert len(x.fake_mode.shape_env.guards) == guards


def test_a_size_from_the_data_is_refused():
    with pytest.raises(Unsupported, match="depends on the data"):
        shape_of(values(torch.nonzero, (2, 30))[1])
