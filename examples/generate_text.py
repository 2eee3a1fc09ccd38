"""Exports SmolLM2-135M-Instruct with a static KV cache, and decodes greedily on ExecuTorch's runtime."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from xnnlower import XnnpackPartitioner
from xnnlower.stock import runtime as stock_runtime

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, NEW_TOKENS = 128, 32
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Decoder(torch.nn.Module):
    """One token in, its logits out. Keys and values stay in buffers of a fixed size."""

    def __init__(self, llama: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.head = llama.model, llama.lm_head
        config = llama.config
        self.width = config.hidden_size // config.num_attention_heads
        for layer in self.body.layers:
            for name in ("key_cache", "value_cache"):
                layer.register_buffer(name, torch.zeros(1, config.num_key_value_heads, CONTEXT, self.width))

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = self.body.embed_tokens(token)
        rotation = self.body.rotary_emb(x, position[None])
        seen = (torch.arange(CONTEXT) <= position)[None]
        for layer in self.body.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            query, key, value = (project(normed).view(1, -1, 1, self.width) for project in projections)
            query, key = apply_rotary_pos_emb(query, key, *rotation)
            keys = layer.key_cache.index_copy_(2, position, key)
            values = layer.value_cache.index_copy_(2, position, value)
            mixed = torch.nn.functional.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
            x = x + attention.o_proj(mixed.reshape(1, 1, -1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.head(self.body.norm(x))


def lower(program: torch.export.ExportedProgram, partitioner: object) -> Step:
    edge = to_edge_transform_and_lower(
        program, partitioner=[partitioner], compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    # Masked entries of the cache are still multiplied, by zero, so they must not start as arbitrary bytes.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["_cache"])])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "decoder.pte")
        path.write_bytes(edge.to_executorch(config).buffer)
        method = stock_runtime.load(path)
    return lambda token, position: method(token, position)[0]


def generate(step: Step, prompt: list[int]) -> tuple[list[int], float]:
    """The new tokens, and tokens a second."""
    tokens, start = list(prompt), time.perf_counter()
    steps = len(prompt) + NEW_TOKENS - 1
    for position in range(steps):
        logits = step(torch.tensor([[tokens[position]]]), torch.tensor([position]))
        if position == len(tokens) - 1:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :], steps / (time.perf_counter() - start)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--int4", action="store_true", help="int4 weights in groups of 32, with int8 activations")
    parser.add_argument("--stock", action="store_true", help="also time the stock partitioner's file")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    stock_runtime.set_threads(arguments.threads)

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    llama = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    generated = llama.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
    expected = generated[0, len(prompt) :].tolist()
    print(f"eager, float32: {tokenizer.decode(expected)!r}")

    decoder = Decoder(llama).eval()
    if arguments.int4:
        quantize_(decoder, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    program = torch.export.export(decoder, (torch.tensor([[1]]), torch.tensor([0])))
    steps = {"xnnlower": lower(program, XnnpackPartitioner())}
    if arguments.stock:
        steps["stock"] = lower(program, StockPartitioner())

    rounds = [{name: generate(step, prompt) for name, step in steps.items()} for _ in range(3)]
    for name in steps:
        tokens, speed = sorted((results[name] for results in rounds), key=lambda result: result[1])[1]
        print(f"{name}, {speed:.1f} tokens a second: {tokenizer.decode(tokens)!r}")
    # Quantized weights may lead to other words.
    return not arguments.int4 and rounds[0]["xnnlower"][0][: len(expected)] != expected


if __name__ == "__main__":
    sys.exit(main())
