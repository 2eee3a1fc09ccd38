"""Makes one linear of those that read the same input, such as attention's three projections, and two of one."""

import collections

import torch
from torch import fx

from xnnlower.quantization.graph.deferred import narrowed, stacked
from xnnlower.quantization.graph.parts import Kind, Part, makes_a_choice, parts_of
from xnnlower.quantization.graph.stored import add_buffer, call_like, drop_unused_tensors

aten = torch.ops.aten


def merge_sibling_linears(module: fx.GraphModule) -> None:
    families = collections.defaultdict(list)
    for part in parts_of(module):
        if part.kind is Kind.LINEAR and not part.obstacle and len(part.nodes) == 1:
            source, weight, *_ = part.nodes[0].all_input_nodes
            if len(weight.users) == 1 and part.nodes[0].target is aten.linear.default and not makes_a_choice(part):
                families[source].append(part)
    for source, siblings in families.items():
        if len(siblings) > 1:
            _merge(module, source, siblings)
    drop_unused_tensors(module)
    module.recompile()


def _merge(module: fx.GraphModule, source: fx.Node, siblings: list[Part]) -> None:
    first = siblings[0].nodes[0]
    with module.graph.inserting_before(first):
        stored = [add_buffer(module, f"{first.name}_merged", stacked([layer.weight for layer in siblings]))]
        if any(layer.biases for layer in siblings):
            biases = [layer.biases.get(layer.nodes[0], torch.zeros(len(layer.weight))) for layer in siblings]
            stored.append(add_buffer(module, f"{first.name}_merged_bias", torch.cat(biases)))
        merged = call_like(first, aten.linear.default, source, *stored)
    start = 0
    for layer in siblings:
        node, end = layer.nodes[0], start + len(layer.weight)
        node.target, node.args, node.kwargs = aten.slice_copy.Tensor, (merged, -1, start, end), {}
        start = end


def split_linear(module: fx.GraphModule, layer: Part, row: int) -> tuple[Part, Part]:
    """The linears of its rows before this one, and of the rest."""
    (node,), pieces = layer.nodes, []
    with module.graph.inserting_before(node):
        for start, end in ((0, row), (row, len(layer.weight))):
            weight, biases = narrowed(layer.weight, start, end - start), [x[start:end] for x in layer.biases.values()]
            stored = [add_buffer(module, f"{node.name}_from_{start}_{i}", x) for i, x in enumerate([weight, *biases])]
            piece = call_like(node, aten.linear.default, node.args[0], *stored)
            pieces.append(Part(Kind.LINEAR, [piece], weight, dict(zip([piece], biases, strict=False))))
    node.target, node.args, node.kwargs = aten.cat.default, ([piece.nodes[0] for piece in pieces], -1), {}
    return pieces[0], pieces[1]
