import math
import struct
from dataclasses import replace

import pytest

from tests.runtime.graph_cases import CASES
from xnnlower.serialization.blob import read_blob, write_blob
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.flatbuffer import UINT, Table, Vector, decode, encode
from xnnlower.serialization.graph import Bounds, Datatype, Graph, Inline, Node, Op, Source, Value


def clamp(bounds=None, **fields):
    values = dict.fromkeys((0, 1), Value(Datatype.FP32, (2,)))
    return replace(Graph((Node(Op.Clamp, (0,), (1,), bounds=bounds),), values, {0: 0}, {1: 1}), **fields)


@pytest.mark.parametrize("name", CASES)
def test_round_trip_is_exact(name):
    graph = CASES[name]().graph
    blob = write_blob(graph)
    assert read_blob(blob) == graph
    assert write_blob(read_blob(blob)) == blob


def test_the_cases_cover_every_node_kind_and_datatype():
    graphs = [make().graph for make in CASES.values()]
    assert {node.op for graph in graphs for node in graph.nodes} == set(Op)
    assert {value.datatype for graph in graphs for value in graph.values.values()} == set(Datatype)


def test_bytes_do_not_depend_on_the_order_of_mappings():
    graph = CASES["small_network"]().graph
    shuffled = replace(
        graph, values=dict(reversed(graph.values.items())), sources=dict(reversed(graph.sources.items()))
    )
    assert write_blob(shuffled) == write_blob(graph)


def test_zero_bounds_keep_their_sign_and_differ_from_none():
    low, high = read_blob(write_blob(clamp(Bounds(-0.0, 0.0)))).nodes[0].bounds
    assert (math.copysign(1, low), math.copysign(1, high)) == (-1, 1)
    assert read_blob(write_blob(clamp())).nodes[0].bounds is None


def test_an_unused_input_keeps_its_position():
    graph = clamp(inputs={1: 0}, outputs={3: 1})
    assert read_blob(write_blob(graph)) == graph


def test_a_value_cannot_be_two_arguments():
    with pytest.raises(FormatError, match="two of the delegate's arguments"):
        write_blob(clamp(outputs={1: 1, 2: 1}))


def test_equal_inline_constants_are_stored_once_and_aligned():
    first, second = b"first constant!!!", b"second"
    constants = {i: Value(Datatype.FP32, (1,), Inline(data)) for i, data in enumerate((first, first, second), 2)}
    blob = write_blob(clamp(values=clamp().values | constants))
    assert blob.count(first) == 1
    assert blob.index(first) % 16 == blob.index(second) % 16 == 0


def test_sources_lie_inside_the_constants_region():
    graph = clamp(sources={7: Source("aten.relu", "blocks.0", "modèle.py:3")})
    blob = write_blob(graph)
    start, size = struct.unpack_from("<IQ", blob, 18)
    assert start + size == len(blob)
    assert b"blocks.0" in blob[start:]
    assert read_blob(blob) == graph


def test_sources_of_a_later_version_are_skipped():
    blob = write_blob(clamp(sources={7: Source("a", "b", "c")}))
    assert read_blob(blob.replace(b"XLSRC001", b"XLSRC002")) == clamp()


def test_every_truncation_is_refused():
    blob = write_blob(CASES["scalars_and_unpacked_constants"]().graph)
    for size in range(len(blob)):
        with pytest.raises(FormatError):
            read_blob(blob[:size])


def test_offsets_that_share_one_large_vector_are_refused():
    root = Table("Root", {"items": Vector(Table("Item", {"numbers": Vector(UINT)}))})
    data = bytearray(encode(root, {"items": [{"numbers": range(1000)}, *[{}] * 99]}, b"TEST"))
    first = data.index(struct.pack("<I", 100)) + 4
    (offset,) = struct.unpack_from("<I", data, first)
    struct.pack_into("<100I", data, first, *range(offset, offset - 400, -4))
    with pytest.raises(FormatError, match="more data than it holds"):
        decode(root, memoryview(data))
