"""Exports all-MiniLM-L6-v2 with a dynamic sequence length, and compares its embeddings with eager PyTorch."""

import sys
import tempfile
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from transformers import AutoModel, AutoTokenizer

from xnnlower import XnnpackPartitioner
from xnnlower.stock import runtime as stock_runtime

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256
SENTENCES = [
    "Hello.",
    "The cat sat on the mat.",
    "A phone runs the whole model in one delegate, and the answer is the one that PyTorch gives.",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness. "
    * 9,
]


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1))


@torch.no_grad()
def main() -> int:
    model, tokenizer = Embedder().eval(), AutoTokenizer.from_pretrained(NAME)

    def tokenize(sentence: str) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(
            sentence, padding=True, pad_to_multiple_of=16, truncation=True, max_length=LONGEST, return_tensors="pt"
        )
        return batch.input_ids, batch.attention_mask

    length = {1: torch.export.Dim("length", min=2, max=LONGEST)}
    program = torch.export.export(model, tokenize(SENTENCES[1]), dynamic_shapes=(length, length))
    partitioner = XnnpackPartitioner()
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    print(f"Delegates: {len(edge.exported_program().graph.find_nodes(op='get_attr'))}.")
    print(f"Outside: {', '.join(sorted({refusal.op.split('.')[1] for refusal in partitioner.report}))}.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.pte")
        path.write_bytes(edge.to_executorch().buffer)
        embed = stock_runtime.load(path)

    errors = []
    for sentence in SENTENCES:
        ids, mask = tokenize(sentence)
        errors.append((embed(ids, mask)[0] - model(ids, mask)).abs().max().item())
        print(f"{int(mask.sum()):3} tokens, padded to {mask.numel():3}: largest difference {errors[-1]:.1e}")
    return not all(error < 1e-4 for error in errors)


if __name__ == "__main__":
    sys.exit(main())
