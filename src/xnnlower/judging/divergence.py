"""Finds the first node at which a lowered program parts from eager, by bisection.

Each trial lowers the program up to one node and returns the tensors that are alive there. Returning every tensor at
once would be quicker, but would prevent the fusions that may be at fault, and could not locate a crash.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import is_item, item_of, location_of, module_of, name_of, value_of
from xnnlower.judging.comparing import check
from xnnlower.loading.programs import export_like, flat_module, is_quantization, run_eagerly
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.stock.process import StockProcess
from xnnlower.stock.runner import Runner
from xnnlower.support.errors import failing_as
from xnnlower.support.report import Progress


@dataclasses.dataclass(frozen=True)
class Divergence:
    node: str  # Its name in the exported program.
    op: str
    module: str
    source: str  # "path:line", or empty if the program has no stack traces.
    code: str


def first_divergence(
    program: ExportedProgram,
    arguments: Sequence[Any],
    tolerance: float,
    new_partitioner: Callable[[], Partitioner],
    process: StockProcess | Runner,
    progress: Progress,
) -> Divergence | None:
    """None if every part of the program agrees with eager."""
    candidates = _comparable_nodes(flat_module(program).graph)

    @functools.cache
    def diverges(node: fx.Node) -> bool:
        progress(f"Looking for the first node that diverges: trying {node.name}")
        with failing_as(f"the model can't be cut after {node.name}"):
            part = export_like(program, _up_to(program, node.name), arguments)
            expected = run_eagerly(part, arguments)
        return bool(
            check(process, to_bytes(to_edge(part, new_partitioner())), arguments, expected, tolerance)[0].problem
        )

    position = bisect.bisect_left(candidates, True, key=diverges)
    if position == len(candidates):
        return None
    return divergence_at(_computing_node(candidates[position]))


def divergence_at(node: fx.Node) -> Divergence:
    path, line, code = location_of(node)
    return Divergence(node.name, name_of(node), module_of(node), f"{path}:{line}" if path else "", code)


def _comparable_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The tensors that depend on an input, but for quantized integers and their scales, which may round otherwise."""
    varying = set(graph.find_nodes(op="placeholder"))
    nodes = []
    for node in graph.nodes:
        if node.op == "call_function" and varying.intersection(node.all_input_nodes):
            varying.add(node)
            is_internal = is_quantization(item_of(node)[0] if is_item(node) else node)
            is_internal = is_internal and "dequantize" not in name_of(node)
            if isinstance(value_of(node), torch.Tensor) and not is_internal:
                nodes.append(node)
    return nodes


def _up_to(program: ExportedProgram, name: str) -> fx.GraphModule:
    module = flat_module(program)
    nodes = list(module.graph.nodes)
    end = [node.name for node in nodes].index(name)
    later = dict.fromkeys(nodes[end + 1 :])
    earlier = [node for node in _comparable_nodes(module.graph) if node not in later]
    alive = [node for node in earlier if node is nodes[end] or any(user in later for user in node.users)]
    for node in reversed(later):
        module.graph.erase_node(node)
    module.graph.output(tuple(alive))
    module.recompile()
    return module


def _computing_node(node: fx.Node) -> fx.Node:
    """The operator behind a getitem, or behind the quantize and dequantize that round its result."""
    while (is_item(node) or is_quantization(node)) and node.all_input_nodes[0].op == "call_function":
        node = node.all_input_nodes[0]
    return node
