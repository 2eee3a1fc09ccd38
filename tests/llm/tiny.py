"""Tiny decoders with random weights, saved as users save them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END, TURN = 256, 257
TEXT = torch.arange(40)[None] * 5
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SIZES = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
}
_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3_ROPE},
        "tie_word_embeddings": True,
    },
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {},
}


def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<turn>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def decoder(family, **changes):
    """With weights large enough that attention and positions matter, and norms and biases that are not neutral."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.15)
    return model


def save(folder, model):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
