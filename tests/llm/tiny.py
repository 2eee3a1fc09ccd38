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
    "gemma2": {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 0.5},
    "gemma4_text": {
        **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 24, "num_hidden_layers": 4},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
        **{"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 16},
    },
    "gpt_oss": {"head_dim": 16, "sliding_window": 24, "num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        **{"first_k_dense_replace": 1, "num_key_value_heads": 4},
    },
    "lfm2": {"layer_types": ["full_attention", "conv"]},
    "qwen3_5_text": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2},
        **{"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8},
    },
    "granitemoehybrid": {
        **{"layer_types": ["attention", "mamba"], "num_local_experts": 0, "shared_intermediate_size": 96},
        **{"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16},
    },
    "mamba": {"num_hidden_layers": 1, "state_size": 4},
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
