"""The cached graph in eager, on ExecuTorch's own attention kernels, far past its context."""

import copy

import pytest
import torch

from tests.llm import forgetting, tiny
from xnnlower.hub.decoders.caching import add_caches
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.hub.decoders.tracing import attentions
from xnnlower.judging.logits import piece_ends

CONTEXT, CHUNK, POSITIONS = 40, 16, 200


@pytest.mark.parametrize("window", [0, 24, 48, 56, 120])
def test_the_first_tokens_stay_and_the_oldest_go(window, traced):
    module = copy.deepcopy(traced("qwen2")[0])
    for node in attentions(module):
        node.update_arg(4, window)
    add_caches(module, LanguageModel(CONTEXT, CHUNK, 258, [], POSITIONS))
    layers = {"use_sliding_window": True, "sliding_window": window, "layer_types": ["sliding_attention"]}
    model = tiny.decoder("qwen2", num_hidden_layers=1, **layers if window else {})
    # The second chat starts over on the cache of the first, as after the runner's reset().
    for ends in ([*range(CHUNK, POSITIONS, CHUNK), POSITIONS], piece_ends(POSITIONS, CHUNK)):
        tokens = torch.randint(256, (POSITIONS,))
        pieces = zip([0, *ends], ends, strict=False)
        got = torch.cat([module(tokens[None, start:end], torch.tensor([start]))[0] for start, end in pieces])
        torch.testing.assert_close(got, forgetting.logits_after(model, tokens, ends, CONTEXT, CHUNK), atol=1e-4, rtol=0)
