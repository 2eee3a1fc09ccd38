"""Rewrites a traced decoder into the runner's step: new tokens and their first position in, the last logits out."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines the llama operators)
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.llm.tracing import attentions
from xnnlower.quantization.graph.stored import add_buffer, operands
from xnnlower.support.errors import ToolError

aten, llama = torch.ops.aten, torch.ops.llama

# In the name of each cache whose unwritten slots are read, behind a mask. The file must start them as zeros.
RING = "ring_cache"


@dataclasses.dataclass(frozen=True)
class _Ring:
    """A cache for a sliding window. It has room for the window of a chunk's first token, and for the chunk."""

    size: int
    slots: fx.Node  # Where the new tokens go.
    mask: fx.Node
    is_past_window: fx.Node


def add_caches(module: fx.GraphModule, context: int, chunk: int) -> None:
    graph, layers = module.graph, attentions(module)
    tokens, first_position = graph.find_nodes(op="placeholder")
    length = tokens.meta["val"].shape[1]
    _keep_last_position(layers[-1], length)

    readers = list(first_position.users)
    with graph.inserting_before(first_position.next):
        start = graph.call_function(_as_number, (first_position,))
        positions = graph.call_function(_positions, (tokens, first_position))
        windows = sorted({operands(node)[4] for node in layers if 0 < operands(node)[4] < context})
        rings = {window: _ring(positions, window, min(window + chunk - 1, context)) for window in windows}
    for reader in readers:
        reader.replace_input_with(first_position, positions)

    for node in layers:
        query, key, value, scale, window = operands(node)
        _, heads, _, width = key.meta["val"].shape
        ring = rings.get(window)
        # Heads take the place of the batch, so that each one's keys lie together in memory.
        shape, name = (heads, ring.size if ring else context, 1, width), RING if ring else "cache"
        with graph.inserting_before(node):
            caches = [add_buffer(module, f"{node.name}_{part}_{name}", torch.zeros(shape)) for part in ("key", "value")]
            arguments = query, key, value, *caches, scale
            if ring:
                state = first_position, ring.slots, ring.mask, ring.is_past_window
                result = graph.call_function(_attend_in_ring, (*arguments, *state))
            else:
                result = graph.call_function(_attend_in_cache, (*arguments, start))
            result.meta = dict(node.meta)
            if node is layers[-1]:
                result = graph.call_function(aten.slice_copy.Tensor, (result, 1, -1))
        node.target, node.args = _by_token, (result,)
    graph.eliminate_dead_code()
    module.recompile()


def _keep_last_position(last_attention: fx.Node, length: torch.SymInt) -> None:
    """After the last attention no position affects another, so only the last one goes on.

    The caller cuts the attention's own result.
    """
    graph = last_attention.graph
    later: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if any(source is last_attention or source in later for source in node.all_input_nodes):
            later[node] = None
    cut: dict[fx.Node, Any] = {last_attention: last_attention}
    for node in later:
        for source in node.all_input_nodes:
            if source not in later and source not in cut and has_free_symbols(source.meta.get("val", 0)):
                with graph.inserting_before(node):
                    cut[source] = _at_last_position(source, length)
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda source: cut.get(source, source))


def _at_last_position(node: fx.Node, length: torch.SymInt) -> fx.Node | int:
    value, symbol = node.meta["val"], length.node.expr
    if isinstance(value, torch.SymInt):
        return int(value.node.expr.subs(symbol, 1))
    axes = [axis for axis, size in enumerate(value.shape) if has_free_symbols(size)]
    if len(axes) != 1 or value.shape[axes[0]].node.expr != symbol:
        raise ToolError(f"its last layer has a value of shape {list(value.shape)}, which is not one row for each token")
    return node.graph.call_function(aten.slice_copy.Tensor, (node, axes[0], -1))


def _ring(positions: fx.Node, window: int, size: int) -> _Ring:
    call = positions.graph.call_function
    slots = call(torch.remainder, (positions, size))
    return _Ring(size, slots, call(_ring_mask, (positions, window, size)), call(_is_past, (positions, window)))


# The functions below are traced into the file.


def _as_number(position: torch.Tensor) -> Any:
    return position.item()


def _positions(tokens: torch.Tensor, first_position: torch.Tensor) -> torch.Tensor:
    return (torch.arange(tokens.shape[1]) + first_position)[None]


def _is_past(positions: torch.Tensor, window: int) -> torch.Tensor:
    return positions[0, -1] >= window


def _ring_mask(positions: torch.Tensor, window: int, size: int) -> torch.Tensor:
    newest = positions[:, -1:]
    held = newest - (newest + torch.arange(size, 0, -1)) % size  # The position in each slot. Negative if none yet.
    oldest = (positions.T - (window - 1)).clamp(min=0)
    return torch.where((held >= oldest) & (held <= positions.T), 0.0, -torch.inf)


def _by_key_head(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """From [1, heads, tokens, width] to [key heads, tokens, heads for each key head, width]."""
    return [x.reshape(key.shape[1], -1, *x.shape[2:]).transpose(1, 2).contiguous() for x in (query, key, value)]


def _by_token(result: torch.Tensor) -> torch.Tensor:
    return result.transpose(0, 1).contiguous().view(1, result.shape[1], -1, result.shape[3])


def _attend_in_cache(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    start: int,
) -> torch.Tensor:
    arguments = _by_key_head(query, key, value)
    return llama.sdpa_with_kv_cache(*arguments, keys, values, start, query.shape[2], None, 0.0, True, scale)


def _attend_in_ring(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    first_position: torch.Tensor,
    slots: torch.Tensor,
    mask: torch.Tensor,
    is_past_window: torch.Tensor,
) -> torch.Tensor:
    """Given a mask, the operator reads the whole ring. So until the window is full, it is not given one."""
    query, key, value = _by_key_head(query, key, value)
    slots = slots.expand(len(keys), -1).contiguous()
    llama.update_cache_with_indices(key, keys, 0, slots)
    llama.update_cache_with_indices(value, values, 0, slots)

    def masked(query: Any, keys: Any, values: Any, first_position: Any, mask: Any) -> tuple[torch.Tensor]:
        return (llama.custom_sdpa(query, keys, values, 0, mask, 0.0, False, scale),)

    def causal(query: Any, keys: Any, values: Any, first_position: Any, mask: Any) -> tuple[torch.Tensor]:
        return (llama.custom_sdpa(query, keys, values, first_position.item(), None, 0.0, True, scale),)

    arguments = query, keys, values, first_position, mask
    return torch.ops.higher_order.cond(is_past_window, masked, causal, arguments)[0]
