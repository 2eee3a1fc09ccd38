"""Whole exports of every family, and of pretrained models. `make test-llm` runs them."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.llm import tiny
from xnnlower import XnnpackPartitioner, tools
from xnnlower.hub.decoders import exporting, sessions
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.hub.decoders.tracing import trace
from xnnlower.hub.texts import held_out_text
from xnnlower.judging.logits import piece_ends
from xnnlower.quantization.rounding import operators
from xnnlower.support.report import no_progress

pytestmark = pytest.mark.usefixtures("shared_child")
PRETRAINED = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.13, "openai-community/gpt2": 0.05}  # With the most divergence.
# One more than the layers that write keys or recur, and four for a layer of experts, or six if it picks groups.
DELEGATES = {"gpt_oss": 11, "deepseek_v3": 9, "lfm2": 2, "mamba": 2}


def assert_greedy_text_is_that_of_transformers(source, pte):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(held_out_text())["input_ids"]
    for length in (1, 127, 128, 129, 300):
        expected = model.generate(torch.tensor([tokens[:length]]), max_new_tokens=64, do_sample=False)[0, length:]
        report = tools.generate(pte, tokenizer.decode(tokens[:length]), raw=True, max_tokens=64)
        assert (report.prompt_tokens, report.tokens) == (length, expected.tolist())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_in_float32(family, tmp_path):
    model = tiny.decoder(family)
    report = tools.llm(tiny.save(tmp_path / "model", model), tmp_path / "model.pte", quantize="none")
    assert report.delegates == DELEGATES.get(family, 3)
    assert_greedy_text_is_that_of_transformers(tmp_path / "model", report.path)
    # To the context's very end, in whole chunks and in small pieces. A window's cache wraps around on the way.
    tokens = torch.randint(256, (512,))
    for ends in ([128, 256, 384, 512], piece_ends(512, 10)):
        got = torch.from_numpy(sessions.logits_after(report.path, tokens.tolist(), ends))[:, : model.config.vocab_size]
        torch.testing.assert_close(got, model(tokens[None]).logits[0, [end - 1 for end in ends]], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "quantize", "options", "most"),
    [
        ("llama", "int8", {"target": "armv8.2"}, 0.001),
        ("qwen2", "int4", {"runtime": "1.1"}, 0.05),
        ("qwen3", "int4", {"context": 8}, 0.05),
        ("phi3", "int4", {"context": 128}, 0.05),
    ],
)
def test_family_quantized(family, quantize, options, most, tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.decoder(family, intermediate_size=75))
    report = tools.llm(folder, tmp_path / "model.pte", quantize=quantize, **options)
    assert report.delegates == 3 and 0 < report.closeness.divergence < most


def test_one_wrong_scale_keeps_the_file_from_being_written(xnnlower, tmp_path, monkeypatch):
    def lower_with_fault(module, *arguments):
        weight = next(node for node in module.graph.nodes if node.target is operators.real_channels)
        module.get_buffer(weight.args[1].target).mul_(1.2)
        return lower_decoder(module, *arguments)

    lower_decoder = exporting.lower_decoder
    monkeypatch.setattr(exporting, "lower_decoder", lower_with_fault)
    outcome = xnnlower("llm", tiny.save(tmp_path / "model", tiny.decoder("qwen2")), "-o", "model.pte")
    assert outcome.status == 1 and "model.pte was not written" in outcome.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_in_float32(name, tmp_path):
    assert_greedy_text_is_that_of_transformers(name, tools.llm(name, tmp_path / "model.pte", quantize="none").path)


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_in_int4(name, xnnlower):
    assert xnnlower("llm", name, "-o", "model.pte", "--json").json["closeness"]["divergence"] < PRETRAINED[name]
    days = xnnlower("generate", "model.pte", "Monday, Tuesday, Wednesday, Thursday,", "--raw", "--max-tokens", 3).stdout
    assert days.startswith(" Friday")


def test_a_ruined_model_and_an_old_cpu_are_warned_of(xnnlower, tmp_path):
    model = tiny.decoder("qwen2")
    for layer in model.model.layers:  # Attention then picks one key, and rounding changes which.
        layer.self_attn.q_proj.weight *= 30
    report = tools.llm(tiny.save(tmp_path / "model", model), tmp_path / "model.pte", target="armv8")
    old_cpu, ruin = report.warnings
    assert "armv8.2" in old_cpu and report.closeness.decibels < 10 and "--quantize int8" in ruin


def test_a_lowered_decoder_is_not_kept_alive():
    def tables():
        gc.collect()
        return sum(type(x) in (torch.Tensor, torch.nn.Parameter) and x.shape == (263, 64) for x in gc.get_objects())

    module, *_ = trace(tiny.decoder("qwen2", vocab_size=263, num_hidden_layers=1), 40, tiny.TEXT)
    assert tables()
    exporting.lower_decoder(module, LanguageModel(40, 16, 263, [], 200), XnnpackPartitioner(), no_progress)
    del module
    assert not tables()
