"""Runs and exports again an exported program, through a flat copy that leaves the original alone."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import target_of, value_of
from xnnlower.loading.sizes import input_nodes, sizes_of_axis
from xnnlower.support.arrays import Slot
from xnnlower.support.tensors import to_numpy, to_torch

_QUANTIZATION_NAMESPACES = ("quantized_decomposed", "torchao")


def is_quantization(node: fx.Node) -> bool:
    target = target_of(node)
    return target is not None and target.namespace in _QUANTIZATION_NAMESPACES


def is_quantized(program: ExportedProgram) -> bool:
    return any(map(is_quantization, all_nodes(program.graph_module)))


def slots_of(program: ExportedProgram) -> list[Slot]:
    slots = []
    for node in input_nodes(program):
        if isinstance(value := value_of(node), torch.Tensor):
            dtype = to_numpy(torch.empty(0, dtype=value.dtype)).dtype
            slots.append(Slot(node.name, dtype, tuple(sizes_of_axis(size, program) for size in value.shape)))
    return slots


def with_arrays(program: ExportedProgram, arrays: Sequence[np.ndarray]) -> list[Any]:
    """The program's flat arguments: these arrays, among the numbers and strings that were fixed at export."""
    remaining = iter(arrays)
    values = [value_of(node) for node in input_nodes(program)]
    values = [value.node.hint if isinstance(value, torch.SymInt) else value for value in values]
    return [next(remaining) if isinstance(value, torch.Tensor) else value for value in values]


def fresh_input(example: torch.Tensor | np.ndarray) -> torch.Tensor:
    """A copy in a layout that ExecuTorch takes. torch.export would merge two inputs that are one tensor."""
    if isinstance(example, np.ndarray):
        return to_torch(example)
    return example.detach().clone(memory_format=_memory_format(example))


def has_loadable_layout(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=_memory_format(tensor))


def _memory_format(tensor: torch.Tensor) -> torch.memory_format:
    is_channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_channels_last else torch.contiguous_format


def as_tensors(program: ExportedProgram, arguments: Sequence[Any]) -> list[Any]:
    """New tensors, each laid out as the program's example was, since its views depend on that."""
    tensors = [to_torch(argument) for argument in arguments]
    for position, node in enumerate(input_nodes(program)):
        if isinstance(value := value_of(node), torch.Tensor):
            tensors[position] = tensors[position].contiguous(memory_format=_memory_format(value))
    return tensors


def flat_module(program: ExportedProgram) -> fx.GraphModule:
    """A module that takes flat arguments and returns flat results. It shares parameters, but has its own buffers."""
    unlifted = program.module(check_guards=False)
    graph = copy.deepcopy(unlifted.graph)
    graph.set_codegen(fx.graph.CodeGen())
    module = fx.GraphModule(unlifted, graph)
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.detach().clone())
    return module


def run_eagerly(program: ExportedProgram, arguments: Sequence[Any]) -> list[Any]:
    """The program's flat results in PyTorch, from its initial state."""
    with torch.no_grad():
        results = flat_module(program)(*as_tensors(program, arguments))
    return [to_numpy(result) for result in pytree.tree_leaves(results)]


@torch.no_grad()
def export_like(
    program: ExportedProgram, module: fx.GraphModule, arguments: Sequence[Any], added: Sequence[torch.Tensor] = ()
) -> ExportedProgram:
    """Export an edited `flat_module(program)`, with the dynamic axes that the program has, and any added inputs."""
    examples = (
        [to_numpy(leaf) for leaf in pytree.tree_leaves(program.example_inputs)] if program.example_inputs else None
    )
    shapes = [_dynamic_axes(value_of(node), program) for node in input_nodes(program)] + [None] * len(added)
    inputs = (*as_tensors(program, examples or arguments), *added)
    return torch.export.export(module, inputs, dynamic_shapes=shapes or None)


def _dynamic_axes(value: Any, program: ExportedProgram) -> Any:
    if isinstance(value, torch.SymInt):
        return Dim.AUTO
    if not isinstance(value, torch.Tensor):
        return None
    ranges = {axis: sizes_of_axis(size, program) for axis, size in enumerate(value.shape)}
    return {axis: Dim.AUTO(min=sizes[0], max=sizes[-1]) for axis, sizes in ranges.items() if len(sizes) > 1}


def last_outputs(results: Sequence[Any], count: int) -> Sequence[Any]:
    """ExecuTorch puts the inputs that a model writes to before its outputs."""
    return results[len(results) - count :]
