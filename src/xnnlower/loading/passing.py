"""Turns the buffers that methods share into their last arguments and results, and back."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.calls import value_of
from xnnlower.loading.models import Model
from xnnlower.loading.programs import as_tensors, export_like, flat_module
from xnnlower.loading.state import first_values, written_buffers
from xnnlower.support.errors import failing_as
from xnnlower.support.tensors import to_numpy

aten = torch.ops.aten

Samples = list[list[Any]]


@dataclasses.dataclass(frozen=True)
class _Method:
    original: Model
    program: ExportedProgram
    takes: list[str]  # Without a buffer that it only overwrites.
    gives: list[str]


class PassedState:
    def __init__(self, models: Mapping[str, Model], buffers: Collection[str]) -> None:
        self._first = dict(sorted(first_values((model.program for model in models.values()), buffers).items()))
        self._names: dict[str, str] = {}
        taken = {node.name for model in models.values() for node in model.program.graph.find_nodes(op="placeholder")}
        for buffer in self._first:
            name = "state_" + re.sub(r"[^a-z0-9]+", "_", buffer.lower()).strip("_")
            while name in taken:
                name += "2"
            taken.add(name)
            self._names[buffer] = name
        with failing_as("the state can't be made arguments and results"):
            self._methods = {name: self._passing(model) for name, model in models.items()}
        self._needed = [buffer for buffer in self._first if any(buffer in x.takes for x in self._methods.values())]

    def models(self) -> dict[str, Model]:
        samples = self.with_state({})
        return {name: Model(x.program, samples[name], x.original.is_example) for name, x in self._methods.items()}

    @torch.no_grad()
    def with_state(self, given: Mapping[str, Samples]) -> dict[str, Samples]:
        """Each method's given samples, or else its own, with the state that the methods leave when called in order."""
        samples = {name: given.get(name) or method.original.samples for name, method in self._methods.items()}
        writers = {name: flat_module(method.program) for name, method in self._methods.items() if method.gives}
        state = {buffer: to_numpy(value) for buffer, value in self._first.items()}
        extended: dict[str, Samples] = {name: [] for name in samples}
        for turn in range(max(map(len, samples.values()))):
            for name, method in self._methods.items():
                arguments = [*samples[name][turn % len(samples[name])], *(state[buffer] for buffer in method.takes)]
                extended[name].append(arguments)
                if method.gives:
                    with failing_as("the model fails on its inputs in eager PyTorch"):
                        results = writers[name](*as_tensors(method.program, arguments))
                    state.update(zip(method.gives, map(to_numpy, results[-len(method.gives) :]), strict=True))
        return {name: each[: len(samples[name])] for name, each in extended.items()}

    def result_names(self, method: str) -> list[str]:
        """Of the new state, which is all that the method for the initial state gives."""
        buffers = self._methods[method].gives if method in self._methods else self._needed
        return [self._names[buffer] for buffer in buffers]

    def initial(self) -> Model:
        """A method that gives the state to begin with."""
        return Model(torch.export.export(_Initial([self._first[buffer] for buffer in self._needed]), ()), [[]], True)

    def with_buffers(self, name: str, program: ExportedProgram) -> ExportedProgram:
        """A rewritten program of that method, with its state in buffers again."""
        method, module = self._methods[name], flat_module(program)
        graph, output = module.graph, module.graph.output_node()
        inputs, results = graph.find_nodes(op="placeholder"), list(_results(graph))
        buffers = {}
        for buffer in dict.fromkeys([*method.takes, *method.gives]):
            _register(module, buffer, self._first[buffer].clone())
            with graph.inserting_before(None):
                buffers[buffer] = graph.get_attr(buffer)
        with graph.inserting_before(output):
            # One buffer's new value may be another's old one.
            new = [results.pop() for _ in method.gives][::-1]
            new = [graph.call_function(aten.clone.default, (x,)) if x.op == "placeholder" else x for x in new]
            for buffer, value in zip(method.gives, new, strict=True):
                graph.call_function(aten.copy_.default, (buffers[buffer], value))
        output.args = (tuple(results),)
        for buffer, argument in zip(reversed(method.takes), reversed(inputs), strict=False):
            argument.replace_all_uses_with(buffers[buffer])
            graph.erase_node(argument)
        module.recompile()
        return export_like(method.original.program, module, method.original.arguments)

    def _passing(self, model: Model) -> _Method:
        program = model.program
        if not written_buffers(program).isdisjoint(self._first):
            # Each write becomes a new tensor, and one `copy_` into its buffer at the end.
            program = program.run_decompositions({})
        module = flat_module(program)
        graph, takes, gives = module.graph, [], {}
        reads = {str(node.target): node for node in graph.find_nodes(op="get_attr")}
        for buffer, node in ((buffer, reads[buffer]) for buffer in self._first if buffer in reads):
            for user in [user for user in node.users if user.args[:1] == (node,)]:
                if user.target is aten.copy.default:
                    _replace_by_source(user)
            for user in [user for user in node.users if user.args[:1] == (node,)]:
                if user.target is aten.copy_.default:
                    gives[buffer] = user.all_input_nodes[-1]
                    user.replace_all_uses_with(gives[buffer])
                    graph.erase_node(user)
        graph.output_node().args = ((*_results(graph), *gives.values()),)
        for buffer, node in ((buffer, reads[buffer]) for buffer in self._first if buffer in reads):
            if node.users:
                takes.append(buffer)
                with graph.inserting_after([node, *graph.find_nodes(op="placeholder")][-1]):
                    node.replace_all_uses_with(graph.placeholder(self._names[buffer]))
            graph.erase_node(node)
            owner, _, attribute = buffer.rpartition(".")
            delattr(module.get_submodule(owner), attribute)
        module.recompile()
        state = [self._first[buffer].clone() for buffer in takes]
        return _Method(model, export_like(model.program, module, model.arguments, state), takes, list(gives))


class _Initial(torch.nn.Module):
    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        super().__init__()
        # Zeros are made when they are asked for, so they take no room in the file.
        self._zeros = [None if value.any() else (value.shape, value.dtype) for value in values]
        for number, value in enumerate(values):
            if value.any():
                self.register_buffer(f"first_{number}", value)

    def forward(self) -> tuple[torch.Tensor, ...]:
        return tuple(
            torch.zeros(zeros[0], dtype=zeros[1]) if zeros else self.get_buffer(f"first_{number}").clone()
            for number, zeros in enumerate(self._zeros)
        )


def _results(graph: fx.Graph) -> list[Any]:
    return pytree.tree_leaves(graph.output_node().args[0])


def _replace_by_source(copy: fx.Node) -> None:
    """A copy takes only the shape and the type of what it overwrites."""
    source, wanted = copy.all_input_nodes[-1], value_of(copy)
    given = value_of(source)
    with copy.graph.inserting_before(copy):
        if (given.shape, given.dtype, given.stride()) != (wanted.shape, wanted.dtype, wanted.stride()):
            source = copy.graph.call_function(aten.expand.default, (source, list(wanted.shape)))
            source = copy.graph.call_function(aten.to.dtype, (source, wanted.dtype))
            source = copy.graph.call_function(aten.contiguous.default, (source,))
    copy.replace_all_uses_with(source)
    copy.graph.erase_node(copy)


def _register(module: torch.nn.Module, path: str, value: torch.Tensor) -> None:
    *owners, name = path.split(".")
    for owner in owners:
        if not hasattr(module, owner):
            module.add_module(owner, torch.nn.Module())
        module = module.get_submodule(owner)
    module.register_buffer(name, value)
