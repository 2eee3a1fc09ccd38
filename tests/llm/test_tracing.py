"""Which decoders are served, and what the others are told."""

import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2

from tests.llm import tiny
from tests.llm.tiny import TEXT
from xnnlower.hub.decoders.tracing import stateful_nodes, trace
from xnnlower.judging.logits import with_positions
from xnnlower.support.errors import ToolError

LONG_ROPE = {
    "original_max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [9.0] * 4},
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_graph_gives_what_transformers_gives(family):
    changes = (
        {} if {"layer_types", "first_k_dense_replace"} & tiny.FAMILIES[family].keys() else {"num_hidden_layers": 1}
    )
    module, expected, positions = trace(tiny.decoder(family, **changes), 256, TEXT)
    assert positions == 512
    torch.testing.assert_close(module(*with_positions(TEXT)), expected, atol=1e-4, rtol=0)
    if family == "gemma3_text":
        assert [node.args[4] for node in stateful_nodes(module)] == [24, 0]


def test_tracing_leaves_transformers_as_it_was():
    names = dict(vars(modeling_lfm2))
    trace(tiny.decoder("lfm2", num_hidden_layers=1, layer_types=["conv"]), 256, TEXT)
    assert vars(modeling_lfm2) == names


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor a sliding window"),
        ("phi3", LONG_ROPE, "shorter --context"),
    ],
)
def test_refusals(family, changes, reason):
    with pytest.raises(ToolError, match=reason):
        trace(tiny.decoder(family, **changes), 512, TEXT)


def test_positions_that_are_rescaled_only_beyond_the_context():
    module, expected, positions = trace(tiny.decoder("phi3", num_hidden_layers=1, **LONG_ROPE), 64, TEXT)
    assert positions == 128
    torch.testing.assert_close(module(*with_positions(TEXT)), expected, atol=1e-4, rtol=0)


def test_state_beside_the_cache_is_refused():
    model = tiny.decoder("qwen2", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.raises(ToolError, match="keeps state"):
        trace(model, 512, TEXT)
