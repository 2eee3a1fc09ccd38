"""Puts rounded weights into a graph, in place of its float linears and lookups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.stored import add_buffer, weight_of
from xnnlower.quantization.rounding import operators
from xnnlower.quantization.rounding.conditioning import Basis
from xnnlower.quantization.rounding.integers import Rounded


def replace_linear(module: fx.GraphModule, node: fx.Node, basis: Basis, rounded: Rounded) -> None:
    source, _, *bias = node.args
    with module.graph.inserting_before(node):
        source = call_like(
            node, operators.into_basis, source, *_stored(module, node, gains=basis.gains, mixer=basis.mixer)
        )
        source = call_like(node, operators.rounded_rows, source)
        node.args = (source, *_stored(module, node, integers=rounded.values, scales=rounded.scales), *bias)
    node.target = operators.integer_linear


def replace_lookup(module: fx.GraphModule, node: fx.Node, rounded: Rounded) -> None:
    with module.graph.inserting_before(node):
        _replace(node, _bytes_lookup(module, node, rounded))


def replace_tied_lookup(module: fx.GraphModule, node: fx.Node, basis: Basis, rounded: Rounded, bits: int) -> None:
    """Reads the very bytes that the linear with the same weight has, so that a file can store them once.

    Four bits are too few for a lookup, so a second table of two holds what the first one misses.
    """
    mixer = basis.mixer
    with module.graph.inserting_before(node):
        if bits == 8:
            rows = _bytes_lookup(module, node, rounded)
        else:
            rows = _refined_lookup(module, node, basis.of_weight(weight_of(module, node)), rounded)
            # The lookup reads the halves of a byte in the other order than XNNPACK, and the mixer swaps them back.
            assert mixer is not None
            mixer = mixer[:, torch.arange(len(mixer)) ^ 1]
        _replace(
            node, call_like(node, operators.out_of_basis, rows, *_stored(module, node, gains=basis.gains, mixer=mixer))
        )


def _bytes_lookup(module: fx.GraphModule, node: fx.Node, rounded: Rounded) -> fx.Node:
    table = _stored(module, node, integers=rounded.values, scales=rounded.scales)
    return call_like(node, operators.integer_lookup, node.args[1], *table)


def _refined_lookup(module: fx.GraphModule, node: fx.Node, weight: torch.Tensor, rounded: Rounded) -> fx.Node:
    """Gives each pair of columns swapped."""
    missed = weight.div_(rounded.scales[:, None]).sub_(rounded.values).mul_(rounded.scales[:, None])
    # For normal errors, the best four levels are one standard deviation apart, at -1.5, -0.5, 0.5 and 1.5.
    steps = (missed.norm(dim=1) / missed.shape[1] ** 0.5).clamp(min=torch.finfo().tiny)
    levels = missed.div_(steps[:, None]).floor_().clamp_(-2, 1).add_(2).to(torch.uint8)
    unsigned = (rounded.values + 8).to(torch.uint8)
    tables = {
        "nibbles": unsigned[:, 0::2] | (unsigned[:, 1::2] << 4),
        "scales": rounded.scales,
        "crumbs": levels[:, 1::4] | (levels[:, 0::4] << 2) | (levels[:, 3::4] << 4) | (levels[:, 2::4] << 6),
        "steps": steps,
        "zeros": torch.full_like(steps, -0.5),
    }
    return call_like(node, operators.refined_lookup, node.args[1], *_stored(module, node, **tables))


def _stored(module: fx.GraphModule, owner: fx.Node, **tensors: torch.Tensor | None) -> list[fx.Node | None]:
    return [
        None if value is None else add_buffer(module, f"{owner.name}_{name}", value) for name, value in tensors.items()
    ]


def call_like(origin: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    """A new node with the module and the source line of `origin`."""
    node = origin.graph.call_function(function, arguments)
    node.meta.update({key: origin.meta[key] for key in ("stack_trace", "nn_module_stack") if key in origin.meta})
    return node


def _replace(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
