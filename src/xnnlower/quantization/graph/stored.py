"""Spells every product with a stored matrix as aten.linear, the only form that the quantizers look for."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

_PRODUCTS = (aten.addmm.default, aten.mm.default, aten.matmul.default)
# How models get at a matrix: transposed, or as one of the projections that attention stores together.
_SELECTIONS = (
    *(aten.t.default, aten.permute.default, aten.transpose.int, aten.numpy_T.default),
    *(aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)


def spell_products_as_linears(module: fx.GraphModule) -> None:
    """GPT-2's layers call addmm, as do those of a program that was saved after decomposition."""
    for node in list(module.graph.nodes):
        if node.target not in _PRODUCTS or node.kwargs:
            continue
        *bias, source, weight = node.args
        matrix = stored_matrix(module, weight)
        if matrix is None or any(addend.op != "get_attr" or addend.meta["val"].dim() != 1 for addend in bias):
            continue
        with module.graph.inserting_before(node):
            transposed = add_buffer(module, f"{node.name}_weight", matrix.T.contiguous())
        transposed.meta["val"] = weight.meta["val"].T
        node.target, node.args = aten.linear.default, (source, transposed, *bias)
    module.graph.eliminate_dead_code()
    module.recompile()


def stored_matrix(module: fx.GraphModule, node: fx.Node) -> torch.Tensor | None:
    """The node's value, if it is a float32 matrix that the module stores."""
    value = stored_value(module, node)
    is_matrix = isinstance(value, torch.Tensor) and value.dim() == 2 and value.dtype is torch.float32
    return value.detach() if is_matrix else None


def operands(node: fx.Node) -> tuple[Any, ...]:
    """The node's arguments, for a caller that knows their types."""
    return node.args


def weight_of(module: fx.GraphModule, node: fx.Node) -> torch.Tensor:
    """The stored matrix of a linear or of a lookup."""
    return stored_value(module, operands(node)[0 if node.target is aten.embedding.default else 1]).detach()


def stored_vector(module: fx.GraphModule, node: fx.Node) -> torch.Tensor | None:
    value = stored_value(module, node)
    return value.detach() if isinstance(value, torch.Tensor) and value.dim() == 1 else None


def stored_linears(module: fx.GraphModule) -> list[fx.Node]:
    """The linears whose weight the module stores, in the order that they run in."""
    linears = module.graph.find_nodes(op="call_function", target=aten.linear.default)
    return [node for node in linears if stored_matrix(module, operands(node)[1]) is not None]


def stored_value(module: fx.GraphModule, node: fx.Node) -> Any:
    """The node's value, or None if it is computed as the model runs."""
    if node.op == "get_attr":
        # State that the model writes to, such as a cache, is no weight.
        is_written = any(torch.Tag.inplace in getattr(user.target, "tags", ()) for user in node.users)
        return None if is_written or node.meta.get("is_state") else operator.attrgetter(str(node.target))(module)
    if node.target not in _SELECTIONS or len(node.all_input_nodes) != 1:
        return None
    source = stored_value(module, node.all_input_nodes[0])
    return None if source is None else node.target(source, *node.args[1:], **node.kwargs)


def add_buffer(module: fx.GraphModule, name: str, tensor: torch.Tensor) -> fx.Node:
    module.register_buffer(name, tensor)
    return module.graph.get_attr(name)


def release_weight(module: fx.GraphModule, linear: fx.Node) -> None:
    """Free the linear's weight and keep its shape, unless another node reads it."""
    weight = operands(linear)[1]
    if weight.op == "get_attr" and len(weight.users) == 1:
        owner, _, name = weight.target.rpartition(".")
        stand_in = torch.nn.Parameter(weight_of(module, linear).to("meta"), requires_grad=False)
        setattr(module.get_submodule(owner), name, stand_in)


def drop_unused_tensors(module: fx.GraphModule) -> None:
    """Free the parameters and buffers that the graph no longer reads."""
    reads = module.graph.find_nodes(op="get_attr")
    used = {node.target for node in reads if node.users}
    for node in reads:
        if not node.users:
            module.graph.erase_node(node)
    stored = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    for name, _ in stored:
        if name not in used:
            owner, _, attribute = name.rpartition(".")
            delattr(module.get_submodule(owner), attribute)
