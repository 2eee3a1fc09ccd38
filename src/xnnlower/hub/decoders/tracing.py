"""Traces a decoder into a plain graph from tokens and their positions to logits, or says why it can't be served."""

import itertools
from typing import Any

import torch
from torch import fx

from xnnlower.hub.decoders.attention import attend, use_opaque_attention
from xnnlower.hub.decoders.experts import use_opaque_experts
from xnnlower.hub.decoders.graphs import plain_graph
from xnnlower.hub.decoders.recurrences import preceded, recur, use_opaque_recurrences
from xnnlower.support.errors import ToolError, failing_as

_PROBE_LENGTH = 7
_PROBE_TOLERANCE = 1e-3  # Of the largest logit.


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        everything = torch.ones_like(tokens)
        return self.model(input_ids=tokens, attention_mask=everything, position_ids=positions, use_cache=False).logits


@torch.no_grad()
def trace(model: Any, context: int, text: torch.Tensor) -> tuple[fx.GraphModule, torch.Tensor, int]:
    """A graph that shares the model's weights, transformers' own logits for `text`, and the positions that it has.

    Only its calls of `attend`, `preceded` and `recur` look at earlier tokens. The model is of no other use afterwards.
    """
    length = min(_PROBE_LENGTH, context)
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    # The last positions of each length, where a model that rescales them for long texts would have begun to.
    probes = {end: (tokens, torch.arange(end - length, end)[None]) for end in _lengths(model.config, context)}
    probe = probes[context]
    logits = _Logits(model)
    with failing_as("it does not run in transformers"):
        original = logits(text, torch.arange(text.shape[1])[None])
        expected = {end: logits(*each) for end, each in probes.items()}
        logits(tokens, torch.arange(length)[None])  # Undoes such rescaling.
    if not original.isfinite().all():
        raise ToolError("its logits are NaN or infinite in transformers")

    with failing_as("it does not run with transformers' interfaces for attention, experts and recurrences"):
        use_opaque_attention(model)
        use_opaque_experts(model)
        use_opaque_recurrences(model)
        _fix_rotary_frequencies(model)
        right = list(itertools.takewhile(lambda end: agree(logits(*probes[end]), expected[end]), probes))
    if not right:
        raise ToolError(
            f"with plain attention and fixed rotary frequencies, its logits at position {context - 1} are not its "
            "own. If it rescales positions for long texts, choose a shorter --context"
        )
    with failing_as("torch.export can't trace it"):
        lengths = {1: torch.export.Dim.DYNAMIC}
        module = plain_graph(logits, probe, (lengths, lengths))
    with failing_as("it can't take one token at a time"):
        if not stateful_nodes(module) or not agree(_last_token_apart(module, *probe), expected[context][:, -1:]):
            raise ToolError("it keeps state other than keys and values, short convolutions, delta rules and Mamba's")
    return module, original, right[-1]


def _lengths(config: Any, context: int) -> list[int]:
    """The context, and each longer length at which the model's positions may end or change their meaning."""
    config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or context
    unscaled = (getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings") or context
    return sorted({context, longest, min(max(unscaled, context), longest)})


def stateful_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target in (attend, preceded, recur)]


def agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((got - expected).abs().max() <= _PROBE_TOLERANCE * expected.abs().max())


def _fix_rotary_frequencies(model: Any) -> None:
    """Some kinds look at the positions on each call, to change their frequencies past the length of their training."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind is not None and list(module.buffers(recurse=False)):
            module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"


def _last_token_apart(module: fx.GraphModule, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Its logits, when nothing is kept of the others but what the stateful nodes were given."""
    past: dict[fx.Node, Any] = dict.fromkeys(stateful_nodes(module))

    class InTwoCalls(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node not in past:
                return super().run_node(node)
            given, _ = self.fetch_args_kwargs_from_env(node)
            if past[node] is None:
                past[node] = given
                return super().run_node(node)
            pairs = zip(past[node], given, strict=True)
            joined = [torch.cat(pair, 2) if getattr(pair[0], "ndim", 0) > 2 else pair[0] for pair in pairs]
            function: Any = node.target
            return function(*joined)[:, :, tokens.shape[1] - 1 :].contiguous()

    InTwoCalls(module).run(tokens[:, :-1], positions[:, :-1])
    return InTwoCalls(module).run(tokens[:, -1:], positions[:, -1:])
