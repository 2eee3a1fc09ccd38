"""Rewrites a traced decoder into the runner's step: new tokens and their first position in, the last logits out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines the llama operators)
from torch import fx

from xnnlower.hub.decoders import key_cache, states
from xnnlower.hub.decoders.attention import attend
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.hub.decoders.fusing import fuse_steps
from xnnlower.hub.decoders.last_position import keep_last_position
from xnnlower.hub.decoders.recurrences import preceded
from xnnlower.hub.decoders.routing import route_experts
from xnnlower.hub.decoders.tracing import stateful_nodes
from xnnlower.hub.decoders.vocabulary import all_below
from xnnlower.quantization.graph.stored import add_buffer, call_like, operands


def add_caches(module: fx.GraphModule, form: LanguageModel, method: str, is_image: fx.Node | None = None) -> None:
    """Each `method` has state of its own. `is_image` gives 1 for a call whose positions all see each other."""
    graph = module.graph
    tokens, first_position = graph.find_nodes(op="placeholder")
    fuse_steps(module)
    graph.eliminate_dead_code(lambda node: node is is_image or node.is_impure())
    at_last_position = keep_last_position(module, tokens.meta["val"].shape[1])

    readers = list(first_position.users)
    with graph.inserting_before(first_position.next):
        positions = graph.call_function(_positions, (tokens, first_position, form.positions))
    for reader in readers:
        reader.replace_input_with(first_position, positions)

    step = _Step(module, form, method, positions, is_image)
    for node in stateful_nodes(module):
        with graph.inserting_before(node):
            if node.target is attend:
                step.cache_keys(node, node in at_last_position)
            else:
                step.carry_state(node)
    route_experts(module, form.chunk)
    module.recompile()


def _positions(tokens: torch.Tensor, first_position: torch.Tensor, limit: int) -> torch.Tensor:
    return all_below((torch.arange(tokens.shape[1]) + first_position)[None], limit)


@dataclasses.dataclass
class _Step:
    module: fx.GraphModule
    form: LanguageModel
    method: str
    positions: fx.Node
    is_image: fx.Node | None
    made: dict[object, fx.Node] = dataclasses.field(default_factory=dict)

    def cache_keys(self, node: fx.Node, is_last_position: bool) -> None:
        query, key, value, scale, window, cap, sinks = operands(node)
        ring, heads = key_cache.Ring.of(self.form, window), _shape(key)[1]
        count = self._once(key_cache.filled, self.positions, ring.size)
        slots = self._once(key_cache.slots, self.positions, ring.kept, ring.size, heads)
        ahead = self._once(key_cache.ahead, self.positions, ring.size)
        cleared = self._once(key_cache.slots, ahead, ring.kept, ring.size, heads)
        spans = self._once(key_cache.last_seen, self.positions, count, *dataclasses.astuple(ring))
        queried = self._once(torch.slice_copy, self.positions, 1, -1) if is_last_position else self.positions
        mask = self._once(key_cache.mask, queried, spans, _shape(node)[1] // heads, self.is_image)

        def cached(new: fx.Node, part: str) -> fx.Node:
            if (place := (new, ring)) not in self.made:  # Layers may share their keys and values.
                empty = torch.zeros(1, heads * ring.size, 1, _shape(new)[3])
                cache = add_buffer(self.module, f"{self.method}_{node.name}_{part}s", empty)
                zeros = self._once(torch.zeros, (1, heads * (key_cache.GROWTH - 1), 1, _shape(new)[3]))
                self.made[place] = call_like(node, key_cache.written, cache, new, slots, zeros, cleared, count)
            return self.made[place]

        node.target = key_cache.attend_in_cache
        factor = add_buffer(self.module, f"{node.name}_scale", torch.tensor([scale / (cap or 1)]))
        node.args = query, cached(key, "key"), cached(value, "value"), mask, factor, cap, sinks

    def carry_state(self, node: fx.Node) -> None:
        if node.target is preceded:
            x, count = operands(node)
            node.target, elements = states.preceded_by_state, _shape(x)[1] * count
        else:
            (_, heads, _, keys), values = _shape(operands(node)[1]), _shape(node)[3]
            node.target, elements = states.recur_from_state, heads * keys * values
        state = add_buffer(self.module, f"{self.method}_{node.name}", states.empty_state(elements))
        node.args = *node.args, state, self._once(states.state_row, self.positions)

    def _once(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        if (call := (function, *arguments)) not in self.made:
            self.made[call] = self.module.graph.call_function(function, arguments)
        return self.made[call]


def _shape(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape
