"""Traces a module into a plain graph that shares its weights, also those that stay on disk."""

from typing import Any

import torch
from torch import fx

from xnnlower.hub.decoders import opaque
from xnnlower.quantization.graph.deferred import Deferred
from xnnlower.quantization.graph.stored import drop_unused_tensors, replace_tensors
from xnnlower.quantization.graph.tidying import spell_products_as_linears

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default)
_VIEWS = (aten.slice.Tensor, aten.unsqueeze.default, aten.contiguous.default)


def plain_graph(model: torch.nn.Module, example: tuple[torch.Tensor, ...], sizes: Any = None) -> fx.GraphModule:
    deferred: dict[int, torch.Tensor] = {}

    def stand_in(weight: torch.Tensor) -> torch.Tensor:
        """torch.export would look inside a deferred weight, so it sees one element in its place."""
        if not isinstance(weight, Deferred):
            return weight
        element = torch.nn.Parameter(torch.empty(1).expand(weight.shape), requires_grad=False)
        deferred[element.data_ptr()] = weight
        return element

    def original(weight: torch.Tensor) -> torch.Tensor:
        return deferred.get(weight.data_ptr(), weight)

    replace_tensors(model, stand_in)
    try:
        module = _plain_module(torch.export.export(model, example, dynamic_shapes=sizes))
    finally:
        replace_tensors(model, original)
    replace_tensors(module, original)
    _tidy(module)
    return module


def _plain_module(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Without the checks on its inputs, which would refuse one token now and one position later."""
    checked, graph = program.module(check_guards=False), fx.Graph()
    outputs: Any = graph.graph_copy(checked.graph, {})
    graph.output(outputs[0])
    return fx.GraphModule(checked, graph)


def _tidy(module: fx.GraphModule) -> None:
    """Drop the nodes that do nothing, since each costs time in every later step."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in opaque.FUNCTIONS:
            with graph.inserting_before(node):
                call = graph.call_function(opaque.FUNCTIONS[node.target], node.args)
            node.replace_all_uses_with(call, propagate_meta=True)
        elif _is_identity(node):
            node.replace_all_uses_with(node.args[0])
        elif node.target not in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
            continue
        graph.erase_node(node)
    spell_products_as_linears(module)
    drop_unused_tensors(module)
    module.recompile()


def _is_all_ones(node: Any) -> bool:
    """Recurrent layers multiply by the mask of a batch's padding, and there is none."""
    while getattr(node, "target", None) in _VIEWS:
        node = node.args[0]
    return getattr(node, "target", None) is aten.ones_like.default


def _is_identity(node: fx.Node) -> bool:
    if node.target is aten.mul.Tensor and _is_all_ones(node.args[1]):
        return str(node.meta["val"].shape) == str(node.all_input_nodes[0].meta["val"].shape)
    if node.target in _CASTS:
        return node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype
    return node.target is aten.alias.default or (node.target is aten.dropout.default and not node.args[2])
