"""Exports a model of Llama's architecture with ExecuTorch's own `export_llm`, and with either partitioner.

python -m benchmarks.llm_recipe MODEL OUTPUT [--swap]
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import torch
from executorch.examples.models.llama import export_llama_lib
from executorch.extension.llm.export.config.llm_config import LlmConfig
from transformers import AutoModelForCausalLM

from xnnlower import XnnpackPartitioner

_RENAMES = {
    r"^model\.": "",
    r"embed_tokens": "tok_embeddings",
    r"lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}


def convert(source: str, checkpoint: Path, params: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weights, config = model.state_dict(), model.config
    for pattern, name in _RENAMES.items():
        weights = {re.sub(pattern, name, key): weight for key, weight in weights.items()}
    torch.save(weights, checkpoint)
    shape = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
        "use_scaled_rope": False,
    }
    params.write_text(json.dumps(shape))


def export(source: str, output: Path) -> None:
    """4-bit weights in groups of 32, an 8-bit embedding, and ExecuTorch's attention and cache operators."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, params = Path(folder, "weights.pth"), Path(folder, "params.json")
        convert(source, checkpoint, params)
        config = LlmConfig()
        config.base.checkpoint, config.base.params = str(checkpoint), str(params)
        config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
        config.quantization.qmode, config.quantization.group_size = "8da4w", 32
        config.quantization.embedding_quantize = "8,0"
        # It bounds a call's tokens one below this.
        config.export.max_seq_length, config.export.max_context_length = 129, 2048
        config.export.output_name = str(output.resolve())
        config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
        export_llama_lib.export_llama(config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--swap", action="store_true", help="use our partitioner")
    arguments = parser.parse_args()
    if arguments.swap:
        export_llama_lib.get_xnnpack_partitioner = lambda **_: XnnpackPartitioner()
    export(arguments.model, arguments.output)
