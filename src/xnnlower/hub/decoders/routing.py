"""Gives each expert a linear of its own over just its tokens. With none, XNNPACK skips it."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from xnnlower.backend.operators.decoders import ROUNDED_LINEAR
from xnnlower.quantization.graph.routed import routed_linear
from xnnlower.quantization.graph.stored import add_buffer, call_like, drop_unused_tensors, operands, stored_value
from xnnlower.quantization.rounding import operators


def route_experts(module: fx.GraphModule, most_tokens: int) -> None:
    graph, routes = module.graph, {}
    for node in graph.find_nodes(op="call_function", target=routed_linear, sort=True):
        x, weight, bias, chosen, experts = operands(node)
        is_quantized = x.target is operators.rounded_rows
        with graph.inserting_before(node):
            if chosen not in routes:
                routes[chosen] = call_like(node, _routes, chosen, experts, most_tokens)
            places, back = (call_like(node, operator.getitem, routes[chosen], i) for i in range(2))
            stored = [(_split(module, node, part, experts)) for part in weight.args[:3] if is_quantized]
            layers = [(*each, 0) for each in zip(*stored, strict=True)] or _split(module, node, weight, experts)
            biases = _split(module, node, bias, experts) if bias else [None] * experts
        node.target = _each_expert
        node.args = x.args[0] if is_quantized else x, layers, biases, places, back
    graph.eliminate_dead_code()
    drop_unused_tensors(module)


def _split(module: fx.GraphModule, reader: fx.Node, stored: fx.Node, experts: int) -> list[Any]:
    parts = stored_value(module, stored).chunk(experts)
    return [add_buffer(module, f"{reader.name}_{stored.name}_{number}", part) for number, part in enumerate(parts)]


# The functions below are traced into the file.


def _routes(chosen: torch.Tensor, experts: int, most_tokens: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """For each expert, the places among the choices that name it, and for each choice, its rank among all of those."""
    flat = chosen.flatten()
    is_chosen = torch.arange(experts)[:, None] == flat
    places = [(flat == expert).nonzero().view(-1) for expert in range(experts)]
    for each in places:
        torch._check(each.shape[0] <= most_tokens)
    ranks = is_chosen.flatten().cumsum(0).view(experts, -1).gather(0, flat[None]) - 1
    return places, ranks.view(chosen.shape)


def _each_expert(
    x: torch.Tensor, weights: list[Any], biases: list[Any], places: list[torch.Tensor], back: torch.Tensor
) -> torch.Tensor:
    """A weight is a tensor, or the arguments of `real_channels`."""
    rows, results = x.expand(*back.shape, -1).flatten(0, 1), []
    for weight, bias, own in zip(weights, biases, places, strict=True):
        taken = rows.index_select(0, own)
        if isinstance(weight, torch.Tensor):
            results.append(functional.linear(taken, weight, bias))
        else:
            results.append(ROUNDED_LINEAR(taken, operators.real_channels(*weight), bias, None))
    return functional.embedding(back, torch.cat(results))
