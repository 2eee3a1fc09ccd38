"""Once a call has written all of its state, no position affects another, so only the last one goes on."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.backend.operators.decoders import ROUNDED_LINEAR
from xnnlower.hub.decoders.attention import attend
from xnnlower.hub.decoders.tracing import stateful_nodes
from xnnlower.quantization.graph.stored import operands
from xnnlower.support.errors import ToolError

aten = torch.ops.aten

# Between a recurrence and the next layer, a model may merge its tokens with its heads.
_CUTS = (attend, aten.linear.default, ROUNDED_LINEAR)


def keep_last_position(module: fx.GraphModule, length: torch.SymInt) -> set[fx.Node]:
    """Returns the nodes that now see one position. Attention among them still gets all the new keys and values."""
    writers = {node.args[1:3] if node.target is attend else node: node for node in reversed(stateful_nodes(module))}
    after, later = {max(writers.values())}, dict[fx.Node, None]()
    for node in module.graph.nodes:
        if not after.isdisjoint(node.all_input_nodes):
            after.add(node)
        if (node in after and node.target in _CUTS) or not later.keys().isdisjoint(node.all_input_nodes):
            later[node] = None

    cut: dict[fx.Node, Any] = {}

    def shortened(source: fx.Node) -> Any:
        if source in later or not has_free_symbols(source.meta.get("val", 0)):
            return source
        if source not in cut:
            cut[source] = _at_last_position(source, length)
        return cut[source]

    for node in later:
        with module.graph.inserting_before(node):
            if node.target is attend:
                node.update_arg(0, shortened(operands(node)[0]))
            else:
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), shortened)
    return set(later)


def _at_last_position(node: fx.Node, length: torch.SymInt) -> fx.Node | int:
    value, symbol = node.meta["val"], length.node.expr
    if isinstance(value, torch.SymInt):
        return int(value.node.expr.subs(symbol, 1))
    axes = [axis for axis, size in enumerate(value.shape) if has_free_symbols(size)]
    if len(axes) != 1 or value.shape[axes[0]].node.expr != symbol:
        raise ToolError(f"its last layer has a value of shape {list(value.shape)}, which is not one row for each token")
    return node.graph.call_function(aten.slice_copy.Tensor, (node, axes[0], -1))
