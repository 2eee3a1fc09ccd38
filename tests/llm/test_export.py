"""One export, with a sliding window and a tied table, and all that can be done with its file."""

import io
import json
import shutil
from unittest import mock

import pytest
import torch

from tests.llm import tiny
from xnnlower import tools
from xnnlower.hub import texts
from xnnlower.hub.decoders import sessions
from xnnlower.judging.logits import Reference
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.graph import Datatype, Op
from xnnlower.serialization.program import Tensor
from xnnlower.serialization.pte import read_pte

pytestmark = pytest.mark.usefixtures("shared_child")
CONTEXT = 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.decoder("gemma3_text", vocab_size=1024)  # Its table is padded beyond the tokenizer's end.
    model.generation_config.eos_token_id = [tiny.END, tiny.TURN]
    return tiny.save(tmp_path_factory.mktemp("mon modèle"), model.bfloat16())


@pytest.fixture(scope="module")
def exported(folder, shared_child, tmp_path_factory):
    place = tmp_path_factory.mktemp("mes fichiers")
    (place / "text.txt").write_text("Some lines of the app's own text.\r\n" * 40, encoding="utf-16")
    return tools.llm(folder, place / "tiny.pte", context=CONTEXT, calibration=place / "text.txt")


def test_the_file(exported, xnnlower):
    """One test, so that a run on several workers exports once."""
    generating = generates_its_likeliest_tokens, chats_past_the_context, fails_past_its_positions, refuses_bad_prompts
    for check in (is_lean, tells_the_runner_all, *generating, is_understood):
        check(exported, xnnlower)


def is_lean(exported, xnnlower):
    program = read_pte(exported.path)
    method = program.methods["forward"]
    assert exported.delegates == 3 and 0 < exported.closeness.divergence < 0.1
    assert not [name for name in method.operators if "::copy" in name or "index_put" in name]
    graphs = [read_blob(call.delegate.blob) for call in method.delegate_calls]
    inputs = [graph.values[node.inputs[0]] for graph in graphs for node in graph.nodes if node.op is Op.FullyConnected]
    assert [value.datatype for value in inputs].count(Datatype.QDINT8) == 9  # Four for each layer, and the head.
    # The head's weights are the very bytes of the lookup's table.
    tables = [bytes(value.data) for value in method.values if isinstance(value, Tensor) and value.sizes == (1024, 32)]
    (shared,) = [data for data in program.named_data.values() if data in tables]
    with open(exported.path, "rb") as file:
        assert file.read().count(bytes(shared[:4096])) == 1


def tells_the_runner_all(exported, xnnlower):
    methods = read_pte(exported.path).methods
    told = {name: [method.values[i] for i in method.outputs] for name, method in methods.items() if name != "forward"}
    assert told["get_eos_ids"] == [tiny.END, tiny.TURN]
    assert (told["get_max_seq_len"], told["get_max_context_len"], told["enable_dynamic_shape"]) == (
        [128],
        [200],
        [True],
    )


def generates_its_likeliest_tokens(exported, xnnlower):
    prompt = "é" * 60
    report = xnnlower("generate", exported.path, prompt, "--max-tokens", 12, "--json").json
    given = tiny.tokenizer()(f"user: {prompt}<turn>assistant: ")["input_ids"]
    assert report["prompt_tokens"] == len(given) > 128 and len(report["tokens"]) == 12
    ends = [128, *range(len(given), len(given) + 12)]
    assert (
        sessions.logits_after(exported.path, given + report["tokens"], ends)[1:].argmax(1).tolist() == report["tokens"]
    )
    outcome = xnnlower("generate", exported.path, prompt, "--max-tokens", 12)
    assert "Answer: 12 tokens at" in outcome.stdout and "\x1b" not in outcome.stdout


def chats_past_the_context(exported, xnnlower):
    report = xnnlower("generate", exported.path, "--max-tokens", 20, "a" * 120, "b" * 150, "c", "--json").json
    tokenizer, fed, ends, wanted = tiny.tokenizer(), [], [], {}
    for turn, prompt in zip(report["turns"], ("a" * 120, "b" * 150, "c"), strict=True):
        assert tokenizer.decode(turn["given"]).endswith(f"{'<turn>' * bool(fed)}user: {prompt}<turn>assistant: ")
        assert turn["text"].rstrip("\ufffd") == tokenizer.decode(turn["tokens"], True).rstrip("\ufffd")
        ends += range(len(fed) + 128, len(fed) + len(turn["given"]), 128)
        fed += turn["given"]
        wanted |= dict(enumerate(turn["tokens"], len(fed)))
        ends += range(len(fed), len(fed) + len(turn["tokens"]))
        fed += turn["tokens"][:-1]
    logits = sessions.logits_after(exported.path, fed, ends)
    assert {end: token for end, token in zip(ends, logits.argmax(1), strict=True) if end in wanted} == wanted
    assert len(fed) > CONTEXT + 128 and "forgot" in report["notes"][-1]
    with mock.patch("sys.stdin", io.StringIO(f"{'a' * 120}\n\n{'b' * 150}\r\nc")):
        assert xnnlower("generate", exported.path, "--max-tokens", 20, "--json").json["turns"] == report["turns"]
    assert logits.shape[1] == 1024 and logits[:, 258:].max() < -1e29


def fails_past_its_positions(exported, xnnlower):
    chat = sessions.Chat(exported.path, f"{exported.tokenizer}/tokenizer.json", [])

    def answer():
        chat.ask("x" * 150, 1, 0.0)
        return [piece.token for piece in iter(chat.next_piece, None)]

    first, *_ = answer(), answer(), answer()
    with pytest.raises(RuntimeError):
        answer()
    chat._runner.reset()
    assert answer() == first
    assert (
        "512 positions"
        in xnnlower("generate", exported.path, *["x" * 150] * 4, "--raw", "--max-tokens", 1, "--json").error
    )


def refuses_bad_prompts(exported, xnnlower):
    assert "has 200 tokens" in xnnlower("generate", exported.path, "x" * CONTEXT, "--raw").error
    assert "empty" in xnnlower("generate", exported.path, "", "--raw").error
    assert "takes no images" in xnnlower("generate", exported.path, "x", "--image", "cat.png").error
    assert "temperature" in xnnlower("generate", exported.path, "x", "--temperature", 2).error
    assert "--tokenizer" in xnnlower("generate", shutil.copy(exported.path, "alone.pte"), "x").error


def is_understood(exported, xnnlower):
    assert "a context of 200 tokens, chunks of 128" in xnnlower("inspect", exported.path).stdout
    speeds = xnnlower("bench", exported.path, "--runs", 1).stdout
    assert "A prompt of 200 tokens" in speeds and "Decoding after 184" in speeds
    for phase, tokens in (("decode", 1), ("prompt", 128)):
        rows = xnnlower("profile", exported.path, "--phase", phase, "--runs", 1, "--json").json["operators"]
        assert max(row["flops"] for row in rows if row["module"].endswith("q_proj")) == 2 * tokens * 64 * 128


def test_what_disagrees_with_the_reference():
    exact = torch.randn(20, 100)
    reference = Reference(exact, torch.full((20,), 0.01))
    assert not reference.disagreement(exact + 0.01 * torch.randn(20, 100) + 5)
    assert "typically" in reference.disagreement(exact * 1.05)
    for fault in (0, torch.nan):
        assert reference.disagreement(exact.index_fill(0, torch.tensor(7), fault))


def test_bad_input_is_told_before_the_work(folder, xnnlower, tmp_path):
    def error(model, *options):
        outcome = xnnlower("llm", model, "-o", "out.pte", *options)
        assert "Tracing" not in outcome.stderr
        return outcome.error

    def changed(name, without="", **settings):
        copy = shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns(without))
        (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | settings))
        return copy

    (tmp_path / "out.pte").write_text("earlier")
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "latin.txt").write_bytes("déjà ".encode("latin-1") * 99)
    remote = changed("remote", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in error(remote) and not (tmp_path / "ran").exists()
    assert "no folder" in error("./missing")
    assert "is a file" in error(folder / "model.safetensors")
    assert "512 positions" in error(folder, "--context", 513)
    assert "at least 256" in error(folder, "--calibration", "short.txt")
    assert "not UTF-8" in error(folder, "--calibration", "latin.txt")
    assert "only when quantizing" in error(folder, "--calibration", "short.txt", "--quantize", "none")
    assert "ExecuTorch version" in error(folder, "--runtime", "old")
    assert "not a decoder" in error(changed("t5", model_type="t5"))
    assert "quantized already" in error(changed("gptq", quantization_config={"quant_method": "gptq"}))
    assert "tokenizer" in error(changed("bare", without="tokenizer*"))
    assert "lacks" in error(changed("deeper", num_hidden_layers=3, layer_types=["full_attention"] * 3))
    assert (tmp_path / "out.pte").read_text() == "earlier"
    assert not [*tmp_path.glob(".xnnlower*"), *tmp_path.glob("*.tokenizer")]


def test_calibration_never_sees_the_held_out_text():
    tokenizer = tiny.tokenizer()
    samples = [tokenizer.decode(sample[0]) for sample in texts.calibration_samples(tokenizer, None, 512, [])]
    assert any("<turn>assistant: " in sample for sample in samples)
    assert not [line for line in texts.held_out_text().split(". ") if len(line) > 20 and line in "".join(samples)]


def test_a_model_writes_varied_text_and_leaves_the_callers_seed():
    model, tokenizer = tiny.decoder("qwen2"), tiny.tokenizer()
    model.generation_config.update(top_k=1, eos_token_id=list(range(128)))
    cues, state = [torch.zeros(1, 40, dtype=torch.int64)], torch.get_rng_state()
    samples = torch.cat(texts.own_samples(model, tokenizer, cues, 12))
    assert samples.shape[1] == 12 and len(samples.unique(dim=0)) == len(samples) > 1
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(torch.cat(texts.own_samples(model, tokenizer, cues, 12)), samples)
