"""Our partitioner in place of the stock one, inside ExecuTorch's own `export_llm`. `make test-llm` runs this."""

import torch
from executorch.examples.models.llama import export_llama_lib

from benchmarks import llm_recipe
from tests.llm import tiny
from xnnlower import XnnpackPartitioner, tools
from xnnlower.hub.decoders.sessions import logits_after
from xnnlower.judging.logits import Closeness, piece_ends
from xnnlower.serialization.pte import read_pte


def test_export_llm_gives_the_same_logits_with_less_outside(tmp_path, monkeypatch):
    model = tiny.decoder("llama", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    folder, stock, ours = tiny.save(tmp_path / "model", model), tmp_path / "stock.pte", tmp_path / "ours.pte"
    llm_recipe.export(folder, stock)
    monkeypatch.setattr(export_llama_lib, "get_xnnpack_partitioner", lambda **_: XnnpackPartitioner())
    llm_recipe.export(folder, ours)

    tokens, ends = torch.randint(256, (300,)), piece_ends(300, 128)
    original = model(tokens[None]).logits[0, [end - 1 for end in ends]]
    theirs, got = (torch.from_numpy(logits_after(str(pte), tokens.tolist(), ends)) for pte in (stock, ours))
    assert Closeness.of(got, theirs).divergence < Closeness.of(theirs, original).divergence / 10
    for pte in (stock, ours):
        rows = tools.profile(pte, runs=1).operators
        assert max(row.flops for row in rows) == 2 * 258 * 64  # The output layer, for one token.
    before, after = (read_pte(pte).methods["forward"] for pte in (stock, ours))
    assert len(after.delegate_calls) <= 4 < len(before.delegate_calls)
    assert len(after.operators) < len(before.operators)
