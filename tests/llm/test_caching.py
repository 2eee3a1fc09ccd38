"""Caches and state, far past the context, and again after a chat that left NaN in them."""

import dataclasses

import pytest
import torch

from tests.llm import forgetting, tiny
from xnnlower import XnnpackPartitioner
from xnnlower.hub.decoders import key_cache
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.hub.decoders.lowering import lower_decoder
from xnnlower.hub.decoders.sessions import Session
from xnnlower.hub.decoders.tracing import trace
from xnnlower.judging.logits import piece_ends
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import requirements_of
from xnnlower.support.report import no_progress

CONTEXT, CHUNK, POSITIONS = 40, 16, 200
FORM = LanguageModel(CONTEXT, CHUNK, 258, [], POSITIONS)
FEEDS = [*range(CHUNK, POSITIONS, CHUNK), POSITIONS], piece_ends(POSITIONS, CHUNK)


@pytest.mark.parametrize("window", [0, 1, 24, 40, 41, 120])
@pytest.mark.parametrize("ends", FEEDS, ids=["chunks", "pieces"])
def test_the_first_tokens_stay_and_the_oldest_go(window, ends):
    ring, wanted = key_cache.Ring.of(FORM, window), forgetting.visible(POSITIONS, CONTEXT, window)
    held = torch.full((ring.size,), -1)
    for start, end in zip([0, *ends], ends, strict=False):
        positions = torch.arange(start, end)[None]
        held[key_cache.slots(key_cache.ahead(positions, ring.size), ring.kept, ring.size, 1)] = POSITIONS
        held[key_cache.slots(positions, ring.kept, ring.size, 1)] = positions
        count = key_cache.filled(positions, ring.size)
        assert (held[:count] >= 0).all()
        mask = key_cache.mask(positions, key_cache.last_seen(positions, count, *dataclasses.astuple(ring)), 1, None)
        for position, row in enumerate(mask, start):
            assert sorted(held[:count][row == 0].tolist()) == wanted[position].nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("family", "changes", "runtime"),
    [
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "1.1"),
        ("qwen3_5_text", {}, "1.5"),
    ],
)
def test_a_file_gives_the_logits_of_transformers(family, changes, runtime, tmp_path):
    def decoder():
        model = tiny.decoder(family, **changes)
        model.get_input_embeddings().weight[tiny.TURN] = torch.nan
        return model

    module, *_ = trace(decoder(), CONTEXT, tiny.TEXT)
    path = tmp_path / "model.pte"
    path.write_bytes(b"".join(lower_decoder(module, FORM, XnnpackPartitioner(), no_progress)))
    program, session = read_pte(path), Session(str(path))
    assert not [name for name in program.methods["forward"].operators if "mm" in name or "convolution" in name]
    assert requirements_of(program).runtime == runtime
    for ends in FEEDS:
        for start in range(0, 4 * CHUNK, CHUNK):
            session.step([tiny.TURN] * CHUNK, start)
        tokens = torch.randint(256, (POSITIONS,))
        got = [session.step(tokens[start:end].tolist(), start) for start, end in zip([0, *ends], ends, strict=False)]
        wanted = forgetting.logits_after(decoder(), tokens, ends, CONTEXT)
        torch.testing.assert_close(torch.stack(got), wanted, atol=1e-4, rtol=0)
