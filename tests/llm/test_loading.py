"""Models whose weights stay on disk: as saved in several ways, with adapters, and too large for the computer."""

import json
import types

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.llm import tiny
from xnnlower.hub.decoders import resources
from xnnlower.hub.pretrained import Pretrained
from xnnlower.quantization.graph.deferred import Deferred
from xnnlower.support.errors import ToolError


def logits(model):
    return model(tiny.TEXT, use_cache=False).logits


def loaded(folder, notes=None):
    return Pretrained.open(folder, False).load(folder.parent / "scratch", [] if notes is None else notes)


@pytest.mark.parametrize("saving", ["whole", "in shards", "pickled"])
def test_matrices_stay_on_disk(saving, tmp_path):
    original, folder = tiny.decoder("llama").bfloat16(), tmp_path / "model"
    original.save_pretrained(folder, max_shard_size="40KB" if saving == "in shards" else "1GB")
    tiny.tokenizer().save_pretrained(folder)
    if saving == "pickled":
        (folder / "model.safetensors").unlink()
        torch.save(original.state_dict(), folder / "pytorch_model.bin")
    model = loaded(folder)
    assert isinstance(model.lm_head.weight, Deferred) and model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(logits(model), logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("qwen2", {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    ],
)
def test_an_adapter_is_merged(family, settings, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.decoder(family).bfloat16())
    stored = (base / "model.safetensors").read_bytes()
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if "embed_tokens" in settings["target_modules"]:
        model.resize_token_embeddings(260, mean_resizing=False)
    before, tuned = logits(model), peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)).eval()
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "adapter")
    notes = []
    got = logits(loaded(tmp_path / "adapter", notes))
    torch.testing.assert_close(got, logits(tuned), atol=1e-4, rtol=0)
    assert (got - before).abs().max() > 0.1 and str(base) in notes[0]
    assert (base / "model.safetensors").read_bytes() == stored


def test_adapters_that_can_not_be_merged(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.decoder("qwen2"))
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(target_modules=["q_proj"]))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    for change, reason in [
        ({"base_model_name_or_path": "/content/gone"}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names none"),
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"target_modules": ["q_proj", "k_proj"]}, "k_proj"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(ToolError, match=reason):
            loaded(adapter)


def test_a_vision_tower_is_named(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.decoder("gemma3_text").config.to_dict()
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    notes = []
    loaded(tiny.save(tmp_path / "model", AutoModelForCausalLM.from_config(config)), notes)
    assert notes == ["The file has the model without its vision tower."]


def test_what_cannot_fit_is_refused_from_its_configuration(tmp_path, monkeypatch):
    AutoConfig.for_model("llama", num_hidden_layers=16).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    pretrained = Pretrained.open(tmp_path, False)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=16 * 2**30))
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2**40))
    assert resources.check_resources(pretrained, 4, 6000, tmp_path).startswith("3,500 million weights will take")
    with pytest.raises(ToolError, match=r"this computer has 16\.0; --quantize int4 needs less"):
        resources.check_resources(pretrained, None, 0, tmp_path)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2**30))
    with pytest.raises(ToolError, match=r"1\.0 free"):
        resources.check_resources(pretrained, 4, 6000, tmp_path)
