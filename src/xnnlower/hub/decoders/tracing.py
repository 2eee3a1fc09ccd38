"""Traces a decoder into a plain graph from tokens and their positions to logits, or says why it can't be served."""

import collections
import itertools
from typing import Any

import torch
from torch import fx

from xnnlower.hub.decoders.attention import attend, use_opaque_attention
from xnnlower.quantization.graph.stored import drop_unused_tensors
from xnnlower.quantization.graph.tidying import spell_products_as_linears
from xnnlower.support.errors import ToolError, failing_as

aten = torch.ops.aten

_PROBE_LENGTH = 7
_PROBE_TOLERANCE = 1e-3  # Of the largest logit.
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default)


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

    Each attention in the graph is one call of `attend`. The model is of no other use afterwards.
    """
    if any(weight.dim() > 2 for weight in model.get_decoder().parameters()):
        raise ToolError("it has experts, convolutions or recurrent layers, and only attention and linears are served")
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

    use_opaque_attention(model)
    _fix_rotary_frequencies(model)
    with failing_as("it does not run with transformers' attention interface"):
        right = list(itertools.takewhile(lambda end: _agree(logits(*probes[end]), expected[end]), probes))
    if not right:
        raise ToolError(
            f"with plain attention and fixed rotary frequencies, its logits at position {context - 1} are not its "
            "own. If it rescales positions for long texts, choose a shorter --context"
        )
    with failing_as("torch.export can't trace it"):
        lengths = {1: torch.export.Dim.DYNAMIC}
        module = _plain_module(torch.export.export(logits, probe, dynamic_shapes=(lengths, lengths)))
    _tidy(module)
    with failing_as("it can't take one token at a time"):
        if not attentions(module) or not _agree(_OneAtATime(module).logits(*probe), expected[context]):
            raise ToolError("it keeps state other than attention's keys and values")
    return module, original, right[-1]


def _lengths(config: Any, context: int) -> list[int]:
    """The context, and each longer length at which the model's positions may end or change their meaning."""
    config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or context
    unscaled = (getattr(config, "rope_parameters", None) or {}).get("original_max_position_embeddings") or context
    return sorted({context, longest, min(max(unscaled, context), longest)})


def attentions(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="call_function", target=attend, sort=True)


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((got - expected).abs().max() <= _PROBE_TOLERANCE * expected.abs().max())


def _fix_rotary_frequencies(model: Any) -> None:
    """Some kinds look at the positions on each call, to change their frequencies past the length of their training."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind is not None and list(module.buffers(recurse=False)):
            module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"


def _plain_module(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Without the checks on its inputs, which would refuse one token now and one position later."""
    checked, graph = program.module(check_guards=False), fx.Graph()
    outputs: Any = graph.graph_copy(checked.graph, {})
    graph.output(outputs[0])
    return fx.GraphModule(checked, graph)


def _tidy(module: fx.GraphModule) -> None:
    """Drop the nodes that do nothing, since each costs time in every later step."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is torch.ops.xnnlower.attend.default:
            with graph.inserting_before(node):
                call = graph.call_function(attend, node.args)
            node.replace_all_uses_with(call, propagate_meta=True)
        elif _is_identity(node):
            node.replace_all_uses_with(node.args[0])
        elif node.target not in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
            continue
        graph.erase_node(node)
    spell_products_as_linears(module)
    drop_unused_tensors(module)
    module.recompile()


def _is_identity(node: fx.Node) -> bool:
    if node.target in _CASTS:
        return node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype
    return node.target is aten.alias.default or (node.target is aten.dropout.default and not node.args[2])


class _OneAtATime(fx.Interpreter):
    """Runs the graph token by token, and keeps nothing between them but the keys and values."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._past: dict[fx.Node, list[Any]] = collections.defaultdict(list)

    def logits(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        steps = zip(tokens.split(1, 1), positions.split(1, 1), strict=True)
        return torch.cat([self.run(*step) for step in steps], 1)

    def run_node(self, node: fx.Node) -> Any:
        if node.target is not attend:
            return super().run_node(node)
        (query, key, value, *options), _ = self.fetch_args_kwargs_from_env(node)
        self._past[node].append((key, value))
        keys, values = (torch.cat(parts, 2) for parts in zip(*self._past[node], strict=True))
        return attend(query, keys, values, *options)
