import tempfile

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import nn
from torch.nn import functional as F

from tests.lowering import assert_matches
from xnnlower import XnnpackPartitioner
from xnnlower.backend.reading.bodies import all_nodes


class Method(nn.Module):
    def __init__(self, function, state, layer):
        super().__init__()
        self.function, self.layer = function, layer
        self.register_buffer("state", state)

    def forward(self, x):
        return self.function(self, x)


def write(m, x):
    m.state[1:].copy_(m.layer(x)[1:])
    return x + 1


def read(m, x):
    return m.layer(x + m.state) @ m.state.tanh().T


def read_in_a_branch(m, x):
    def normalized(x):
        return F.layer_norm(m.layer(x), (8,), m.state[1]) + F.batch_norm(x, m.state[2], m.state[0].exp())

    return torch.cond(x.sum() > -1e3, normalized, lambda x: x.tanh(), (x,))


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
@pytest.mark.parametrize("order", [(read, write), (write, read), (read_in_a_branch, write)])
@pytest.mark.parametrize("flow", ["transform", "to_backend"])
def test_a_buffer_that_another_method_writes_is_no_constant(order, flow):
    state, layer = torch.zeros(3, 8), nn.Linear(8, 8).requires_grad_(False)
    methods = {"write" if each is write else "read": Method(each, state, layer) for each in order}
    programs = {name: torch.export.export(method, (torch.ones(3, 8),)) for name, method in methods.items()}
    if flow == "transform":
        edge = to_edge_transform_and_lower(programs, partitioner={name: [XnnpackPartitioner()] for name in methods})
    else:
        edge = to_edge(programs).to_backend(XnnpackPartitioner())
    top = edge.exported_program("read").graph_module
    calls = [node for node in all_nodes(top) if node.op == "call_function"]
    assert {node.target.__name__ for node in calls} - {"cond"} == {"executorch_call_delegate", "getitem"}
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    config = ExecutorchBackendConfig(memory_planning_pass=planning, emit_mutable_buffer_names=True)
    with tempfile.NamedTemporaryFile() as file:
        edge.to_executorch(config).write_to_file(file)
        file.flush()
        program = Runtime.get().load_program(file.name)
        loaded = {name: program.load_method(name) for name in methods}
        for name in ("write", "read", "write", "read"):
            x = torch.randn(3, 8)
            assert_matches(loaded[name].execute([x]), methods[name](x))
