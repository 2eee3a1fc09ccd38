"""Reads, adds and frees the tensors that a graph stores."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# How models get at a matrix: transposed, or as one of the projections that attention stores together.
_SELECTIONS = (
    *(aten.t.default, aten.permute.default, aten.transpose.int, aten.numpy_T.default),
    *(aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)


def operands(node: fx.Node) -> tuple[Any, ...]:
    """The node's arguments, for a caller that knows their types."""
    return node.args


def stored_vector(module: fx.GraphModule, node: fx.Node) -> torch.Tensor | None:
    value = stored_value(module, node)
    return value.detach() if isinstance(value, torch.Tensor) and value.dim() == 1 else None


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


def call_like(origin: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    """A new node with the module and the source line of `origin`."""
    node = origin.graph.call_function(function, arguments)
    node.meta.update({key: origin.meta[key] for key in ("stack_trace", "nn_module_stack") if key in origin.meta})
    return node


def copy_of(module: fx.GraphModule, copies: dict[fx.Node, fx.Node] | None = None) -> fx.GraphModule:
    """With a graph of its own, and the same tensors. `copies` gets the new node for each old one."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {} if copies is None else copies))
    return fx.GraphModule(module, graph)


def replace_tensors(module: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Each parameter and buffer. Those that are tied stay so."""
    changed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # The old one is held, so that its id is not reused.
    for owner in module.modules():
        tensors: Any
        for tensors in (owner._parameters, owner._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if id(tensor) not in changed:
                        changed[id(tensor)] = tensor, change(tensor)
                    tensors[name] = changed[id(tensor)][1]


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
