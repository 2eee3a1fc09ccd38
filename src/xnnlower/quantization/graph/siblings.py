"""Makes one linear of those that read the same input, such as attention's three projections."""

import collections

import torch
from torch import fx

from xnnlower.quantization.graph.parts import Kind, Part, parts_of
from xnnlower.quantization.graph.stored import add_buffer, call_like, drop_unused_tensors

aten = torch.ops.aten


def merge_sibling_linears(module: fx.GraphModule) -> None:
    families = collections.defaultdict(list)
    for part in parts_of(module):
        if part.kind is Kind.LINEAR and not part.obstacle and len(part.nodes) == 1:
            source, weight, *_ = part.nodes[0].all_input_nodes
            if len(weight.users) == 1:
                families[source].append(part)
    for source in list(families):
        if len(siblings := families.pop(source)) > 1:
            _merge(module, source, siblings)
            drop_unused_tensors(module)  # At once, or a large model's weights would be held twice.
    module.recompile()


def _merge(module: fx.GraphModule, source: fx.Node, siblings: list[Part]) -> None:
    first = siblings[0].nodes[0]
    with module.graph.inserting_before(first):
        stored = [add_buffer(module, f"{first.name}_merged", torch.cat([layer.weight for layer in siblings]))]
        if any(layer.biases for layer in siblings):
            biases = [layer.biases.get(layer.nodes[0], torch.zeros(len(layer.weight))) for layer in siblings]
            stored.append(add_buffer(module, f"{first.name}_merged_bias", torch.cat(biases)))
        merged = call_like(first, aten.linear.default, source, *stored)
    start = 0
    for layer in siblings:
        node, end = layer.nodes[0], start + len(layer.weight)
        node.target, node.args, node.kwargs = aten.slice_copy.Tensor, (merged, -1, start, end), {}
        start = end
