"""Computes only the token that is read, as where a classifier takes the first of a transformer's last block.

Those layers then cost next to nothing, so a search need not spend accuracy on them, and their ranges are that token's.
"""

import torch
from torch import fx

from xnnlower.backend.reading.calls import arguments_of, operator_of, value_of
from xnnlower.quantization.graph.stored import call_like

aten = torch.ops.aten

_ELEMENTWISE = ("add", "mul", "gelu", "relu", "silu", "tanh", "dropout")


def skip_unread_rows(module: fx.GraphModule) -> None:
    """The nodes stay the same objects."""
    for pick in module.graph.find_nodes(op="call_function", target=aten.select.int):
        source, axis, index = (arguments_of(pick)[name] for name in ("x", "dim", "index"))
        if value_of(source) is None or not isinstance(index, int) or index < 0:
            continue
        rows = value_of(source).shape[:-1]
        if (axis := axis % (len(rows) + 1)) == len(rows):
            continue
        region, pending = {pick}, [source]
        while pending:
            node = pending.pop()
            if node not in region and region.issuperset(node.users) and _is_by_row(node, rows):
                region.add(node)
                pending += _row_operands(node)
        if not any(operator_of(node) == "linear" for node in region):
            continue
        for node in sorted(region - {pick}):
            for operand in (x for x in _row_operands(node) if x not in region):
                with module.graph.inserting_before(node):
                    node.replace_input_with(
                        operand, call_like(node, aten.slice.Tensor, operand, axis, index, index + 1)
                    )
        pick.args = (source, axis, 0)
    module.recompile()


def _row_operands(node: fx.Node) -> list[fx.Node]:
    if operator_of(node) not in _ELEMENTWISE:
        return node.all_input_nodes[:1]
    return [x for x in node.all_input_nodes if getattr(value_of(x), "ndim", 2) > 1]


def _is_by_row(node: fx.Node, rows: torch.Size) -> bool:
    is_norm = operator_of(node) == "layer_norm" and len(arguments_of(node)["normalized_shape"]) == 1
    if not is_norm and operator_of(node) not in ("linear", *_ELEMENTWISE):
        return False
    # As text, since comparing dynamic sizes would fix them.
    return all(torch.is_tensor(value_of(x)) and str(value_of(x).shape[:-1]) == str(rows) for x in _row_operands(node))
