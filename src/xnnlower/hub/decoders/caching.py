"""Rewrites a traced decoder into the runner's step: new tokens and their first position in, the last logits out."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines the llama operators)
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.hub.decoders.tracing import attentions
from xnnlower.quantization.graph.stored import add_buffer, operands
from xnnlower.support.errors import ToolError

aten, llama = torch.ops.aten, torch.ops.llama

_NEVER_SAMPLED = -1e30


def kept_tokens(context: int) -> int:
    """The first tokens, which are never forgotten. Attention rests on a few of them, and a system prompt lies there."""
    return max(4, context // 16)


@dataclasses.dataclass(frozen=True)
class _Cache:
    """How the layers with one window keep their keys and values."""

    size: int
    attend: Callable[..., torch.Tensor]
    state: tuple[fx.Node, ...]  # The last arguments of `attend`.


def add_caches(module: fx.GraphModule, form: LanguageModel) -> None:
    graph, layers = module.graph, attentions(module)
    tokens, first_position = graph.find_nodes(op="placeholder")
    _keep_last_position(layers[-1], tokens.meta["val"].shape[1])

    readers = list(first_position.users)
    kinds = {node: (operands(node)[4], operands(node)[1].meta["val"].shape[1]) for node in layers}
    with graph.inserting_before(first_position.next):
        positions = graph.call_function(_positions, (tokens, first_position, form.positions))
        caches = {kind: _cache(form, *kind, first_position, positions) for kind in dict.fromkeys(kinds.values())}
    for reader in readers:
        reader.replace_input_with(first_position, positions)

    for node in layers:
        query, key, value, scale, _ = operands(node)
        _, heads, _, width = key.meta["val"].shape
        cache = caches[kinds[node]]
        # Heads take the place of the batch, so that each one's keys lie together in memory.
        empty = functools.partial(torch.zeros, heads, cache.size, 1, width)
        with graph.inserting_before(node):
            stored = [add_buffer(module, f"{node.name}_{part}_cache", empty()) for part in ("key", "value")]
            result = graph.call_function(cache.attend, (query, key, value, *stored, scale, *cache.state))
            result.meta = dict(node.meta)
            if node is layers[-1]:
                result = graph.call_function(aten.slice_copy.Tensor, (result, 1, -1))
        node.target, node.args = _by_token, (result,)
    graph.eliminate_dead_code()
    module.recompile()


def fit_vocabulary(module: fx.GraphModule, form: LanguageModel, rows: int, usable: Sequence[int]) -> None:
    """Give a logit for every token, of which only the `usable` can win. The model itself has `rows` of them."""
    graph = module.graph
    if len(usable) < form.vocabulary:
        penalties = torch.full((form.vocabulary,), _NEVER_SAMPLED).index_fill(0, torch.tensor(usable), 0)
        output = graph.output_node()
        with graph.inserting_before(output):
            arguments = output.args[0], add_buffer(module, "penalties", penalties)
            output.args = (graph.call_function(_penalized, arguments),)
    if rows < form.vocabulary:
        tokens, first_position = graph.find_nodes(op="placeholder")
        with graph.inserting_before(first_position.next):
            known = graph.call_function(_all_below, (tokens, rows))
        tokens.replace_all_uses_with(known, lambda reader: reader is not known)
    module.recompile()


def _cache(form: LanguageModel, window: int, heads: int, first_position: fx.Node, positions: fx.Node) -> _Cache:
    call, room = positions.graph.call_function, min(form.context + form.chunk, form.positions)
    if 0 < window < room:
        # Room for the window of a chunk's first token, and for the chunk. So it loses nothing that the model would see.
        size = min(window + form.chunk - 1, form.positions)
        slots = call(_for_each_head, (call(torch.remainder, (positions, size)), heads))
        state = first_position, slots, call(_ring_mask, (positions, window, size)), call(_is_past, (positions, window))
        return _Cache(size, _attend_in_ring, state)
    start = call(_start, (first_position, form.context))
    if form.positions == form.context:
        return _Cache(room, _attend_in_cache, (start,))
    last_sight = window - form.chunk if 0 < window < form.positions else None
    slots = call(_for_each_head, (call(_slots, (positions, form.context, last_sight)), heads))
    return _Cache(room, _attend_in_cache, (start, slots))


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


# The functions below are traced into the file.


def _all_below(row: torch.Tensor, limit: int) -> torch.Tensor:
    """The row itself. Otherwise this kernel returns an error, where a quantized lookup would abort the app."""
    return row.index_select(0, row.amax(1) // limit)


def _penalized(logits: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(logits, (0, len(penalties) - logits.shape[-1])) + penalties


def _positions(tokens: torch.Tensor, first_position: torch.Tensor, limit: int) -> torch.Tensor:
    return _all_below((torch.arange(tokens.shape[1]) + first_position)[None], limit)


def _start(first_position: torch.Tensor, context: int) -> Any:
    return first_position.clamp(max=context).item()


def _slots(positions: torch.Tensor, context: int, last_sight: int | None) -> torch.Tensor:
    """Each token's own slot within the context, and after that the one of the oldest token that is not kept.

    In a layer with a window, the kept tokens go too, on the last lap that begins by `last_sight`.
    """
    kept = kept_tokens(context)
    slots = torch.minimum(positions, (positions + (context - 2 * kept)) % (context - kept) + kept)
    if last_sight is None:
        return slots
    lap = last_sight - (last_sight - context) % (context - kept)
    return torch.where(positions < lap, slots, (positions + -lap % context) % context)


def _for_each_head(slots: torch.Tensor, heads: int) -> torch.Tensor:
    return slots.expand(heads, -1).contiguous()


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
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    """Once the context is full, new tokens are attended to in the room behind it, and then move to their `slots`.

    A key holds its position already, so the order of the slots does not matter, and no mask is needed.
    """
    query, key, value = _by_key_head(query, key, value)
    result = llama.sdpa_with_kv_cache(query, key, value, keys, values, start, query.shape[1], None, 0.0, True, scale)
    if slots is not None:
        llama.update_cache_with_indices(key, keys, 0, slots)
        llama.update_cache_with_indices(value, values, 0, slots)
    return result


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
    llama.update_cache_with_indices(key, keys, 0, slots)
    llama.update_cache_with_indices(value, values, 0, slots)

    def masked(query: Any, keys: Any, values: Any, first_position: Any, mask: Any) -> tuple[torch.Tensor]:
        return (llama.custom_sdpa(query, keys, values, 0, mask, 0.0, False, scale),)

    def causal(query: Any, keys: Any, values: Any, first_position: Any, mask: Any) -> tuple[torch.Tensor]:
        return (llama.custom_sdpa(query, keys, values, first_position.item(), None, 0.0, True, scale),)

    arguments = query, keys, values, first_position, mask
    return torch.ops.higher_order.cond(is_past_window, masked, causal, arguments)[0]
