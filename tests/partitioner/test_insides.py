"""Each thing that lowering assumes of ExecuTorch holds, and raises where it does not."""

import pytest
import torch
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.backend_details import BackendDetails

from tests.lowering import export, lower
from xnnlower import XnnpackPartitioner
from xnnlower.backend import insides, preprocess
from xnnlower.backend.facts import FACTS


@pytest.fixture(scope="module")
def program():
    return export(torch.tanh, [torch.ones(2)])


def test_all_methods_are_in_sight_at_every_call_of_a_partitioner(program):
    seen = []

    class Watching(XnnpackPartitioner):
        def transform_for_pre_decomposition(self, program):
            seen.append(len(insides.methods_being_lowered()))
            return program

        def partition(self, program):
            seen.append(len(insides.methods_being_lowered()))
            return super().partition(program)

    to_edge_transform_and_lower({"a": program, "b": program}, partitioner=[Watching()])
    alone = to_edge(program).exported_program()
    to_backend(alone, Watching())
    Watching()(alone)
    assert seen == [2, 2, 2, 2, 0, 0]


def test_methods_that_cannot_be_found_raise(program, monkeypatch):
    monkeypatch.setattr(insides, "MethodProgramsPartitionerSpec", type("Renamed", (), {}))
    with pytest.raises(insides.BrokenAssumption, match="holds all methods"):
        to_edge(program).to_backend(XnnpackPartitioner())


def test_lost_meta_raises(program):
    class Forgetting(XnnpackPartitioner):
        def partition(self, program):
            result = super().partition(program)
            del next(iter(program.graph.nodes)).meta[FACTS]
            return result

    with pytest.raises(insides.BrokenAssumption, match="meta"):
        lower(program, partitioner=Forgetting())


def test_our_id_finds_our_backend_beside_the_stock_one_and_is_written_as_the_stock_id(program):
    backends = {backend.__name__: backend for backend in BackendDetails.__subclasses__()}
    assert (backends[insides.BACKEND_ID], backends["XnnpackBackend"]) == (preprocess.XnnlowerBackend, XnnpackBackend)
    lowered = lower(program)
    assert b"XnnpackBackend" in lowered.pte
    assert lowered.graphs[0].sources
