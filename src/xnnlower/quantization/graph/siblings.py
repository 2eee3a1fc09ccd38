"""Makes one linear of those that read the same input, such as attention's three projections."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.stored import (
    add_buffer,
    drop_unused_tensors,
    operands,
    stored_linears,
    stored_vector,
    weight_of,
)

aten = torch.ops.aten


def merge_sibling_linears(module: fx.GraphModule) -> None:
    families = collections.defaultdict(list)
    for node in stored_linears(module):
        has_own_weight = len(operands(node)[1].users) == 1
        if has_own_weight and (_bias_node(node) is None or stored_vector(module, _bias_node(node)) is not None):
            families[node.args[0]].append(node)
    for siblings in families.values():
        if len(siblings) > 1:
            _merge(module, siblings)
            drop_unused_tensors(module)  # At once, or a large model's weights would be held twice.
    module.recompile()


def _bias_node(linear: fx.Node) -> Any:
    return linear.args[2] if len(linear.args) > 2 else None


def _merge(module: fx.GraphModule, siblings: list[fx.Node]) -> None:
    graph, first = module.graph, siblings[0]
    weights = [weight_of(module, node) for node in siblings]
    biases = [_bias_node(node) for node in siblings]
    with graph.inserting_before(first):
        stored = [add_buffer(module, f"{first.name}_merged", torch.cat(weights))]
        if any(biases):
            parts: list[Any] = [
                stored_vector(module, bias) if bias else torch.zeros(len(weight))
                for bias, weight in zip(biases, weights, strict=True)
            ]
            stored.append(add_buffer(module, f"{first.name}_merged_bias", torch.cat(parts)))
        merged = graph.call_function(aten.linear.default, (first.args[0], *stored))
    merged.meta = {key: first.meta[key] for key in ("stack_trace", "nn_module_stack") if key in first.meta}
    start = 0
    for node, weight in zip(siblings, weights, strict=True):
        node.target, node.args = aten.slice_copy.Tensor, (merged, -1, start, start + len(weight))
        start += len(weight)
