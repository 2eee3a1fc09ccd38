"""Which FX nodes depend on no input, and their values, computed with torch when they are first needed."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.backend.reading.bodies import with_bodies
from xnnlower.backend.reading.calls import is_item, target_of, tensors_of, value_of
from xnnlower.backend.reading.stand_ins import STORED_WEIGHT

aten = torch.ops.aten

# Marks on a weight. ExecuTorch's `delegate_external_constants_pass` sets the first, to the name of a .ptd file.
EXTERNAL_TAG = "delegate_constant_tag"
LOOKED_UP = "xnnlower_looked_up"  # The file stores it for a lookup anyway, so folding into it would store it twice.

_PURE_NAMESPACES = ("aten", "prims", "dim_order_ops", "quantized_decomposed", "torchao")
# As views, these neither copy weights nor fill out a broadcast.
_AS_VIEWS = {
    aten.alias_copy.default: aten.alias.default,
    aten.expand_copy.default: aten.expand.default,
    aten.permute_copy.default: aten.permute.default,
    aten.unsqueeze_copy.default: aten.unsqueeze.default,
}


class Constants:
    def __init__(self, program: ExportedProgram, excluded: Container[fx.Node] = ()) -> None:
        signature = program.graph_signature
        changing = {spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
        self._values: dict[fx.Node, Any] = {}
        self._nodes: set[fx.Node] = set()
        self._parameters = {node for node in program.graph.nodes if node.name in signature.inputs_to_parameters}
        given = {x: tensor for x, name, tensor in stored_tensors(program) if name not in changing and x not in excluded}
        for module in with_bodies(program.graph_module):
            self.extend(module.graph, given)

    def extend(self, graph: fx.Graph, given: Mapping[fx.Node, Any]) -> None:
        """Take in a graph, of whose placeholders these have known values."""
        self._values |= given
        for node in graph.nodes:
            if node in given or (_is_foldable(node) and all(x in self._nodes for x in node.all_input_nodes)):
                self._nodes.add(node)

    def is_parameter(self, node: fx.Node) -> bool:
        return node in self._parameters or target_of(node) is STORED_WEIGHT

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def restricted(self, nodes: Iterable[fx.Node]) -> Constants:
        """As one delegate sees them, which holds just these nodes. What it gets from outside is an input to it."""
        view = copy.copy(self)
        view._nodes = set()
        for node in nodes:
            if node in self and all(source in view for source in node.all_input_nodes):
                view._nodes.add(node)
        return view

    def value(self, node: fx.Node) -> Any:
        results = {}
        for step in self._steps(node):
            if step in self._values:
                results[step] = self._stored(step)
            else:
                args, kwargs = fx.node.map_arg((step.args, step.kwargs), results.__getitem__)
                target = target_of(step)
                function: Any = step.target if target is None else _AS_VIEWS.get(target, target)
                with torch.no_grad():
                    results[step] = function(*args, **kwargs)
        self._values[node] = results[node]
        return results[node]

    def is_readable(self, node: fx.Node) -> bool:
        """While it partitions, ExecuTorch replaces most weights with fakes."""
        return not any(isinstance(self._stored(step), FakeTensor) for step in self._steps(node) if step in self._values)

    def external_tag(self, node: fx.Node) -> str | None:
        """The .ptd file that the user chose for the node, or for a weight that it is computed from."""
        tags = (marks_of(step).get(EXTERNAL_TAG) for step in self._steps(node, all=True))
        return next((tag for tag in tags if tag is not None), None)

    def looked_up_addresses(self) -> list[int]:
        return [value.data_ptr() for node, value in self._values.items() if marks_of(node).get(LOOKED_UP)]

    def _stored(self, node: fx.Node) -> Any:
        value = self._values[node]
        if isinstance(value, FakeTensor):
            literal = getattr(value_of(node), "constant", None)
            return value if literal is None else literal
        return value.detach() if isinstance(value, torch.Tensor) else value

    def _steps(self, node: fx.Node, all: bool = False) -> list[fx.Node]:
        """The node and what it is computed from, in graph order, back to known values unless `all`."""
        found, pending = {node}, [node]
        while pending:
            step = pending.pop()
            if all or step not in self._values:
                fresh = set(step.all_input_nodes) - found
                found |= fresh
                pending += fresh
        return sorted(found)


def stored_tensors(program: ExportedProgram) -> Iterator[tuple[fx.Node, str, torch.Tensor]]:
    """Each parameter, buffer and constant: its placeholder, its name and its value."""
    tensors = {**program.constants, **program.state_dict}
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for node in program.graph.find_nodes(op="placeholder"):
        if (name := names.get(node.name)) and isinstance(tensor := tensors.get(name), torch.Tensor):
            yield node, name, tensor


def marks_of(node: fx.Node) -> Mapping[str, Any]:
    return node.meta.get("custom") or {}


def _is_foldable(node: fx.Node) -> bool:
    if is_item(node):
        return True
    target, results = target_of(node), tensors_of(node)
    return (
        target is not None
        and (target.namespace in _PURE_NAMESPACES or target is STORED_WEIGHT)
        and not target._schema.is_mutable
        and not _is_random(node)
        and bool(results)
        and not any(has_free_symbols(result) for result in results)
    )


def _is_random(node: fx.Node) -> bool:
    target = target_of(node)
    # Uninitialized memory would make two exports differ.
    return target is not None and (torch.Tag.nondeterministic_seeded in target.tags or "empty" in target.name())
