"""A chat far past a file's context on ExecuTorch's runner.

xnnlower llm HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pte --context 256
python -m benchmarks.llm_chat smol.pte
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from benchmarks.llm import MODEL
from xnnlower import tools
from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.key_cache import kept_tokens
from xnnlower.judging.logits import Closeness
from xnnlower.stock import runtime as stock_runtime

LENGTH, JUDGED, ANSWER = 1500, 200, 100
SUBJECTS = (
    *("rainbows", "the Roman Empire", "baking bread", "black holes", "learning the piano", "vaccines", "chess"),
    *("volcanoes", "saving money", "honeybees", "the printing press", "tides", "sleep", "bicycles", "coffee"),
    *("glaciers", "photography", "whales", "electric cars", "gardening"),
)


def chat(pte: str) -> list[int]:
    """The first LENGTH tokens that the runner fed to the model."""
    turns = tools.generate(pte, [f"Tell me about {subject}." for subject in SUBJECTS], max_tokens=ANSWER).turns
    tokens = [token for turn in turns for token in turn.given + turn.tokens[:-1]]
    print(f"{len(turns)} turns, {len(tokens)} tokens. The last answer: {turns[-1].text}")
    if len(tokens) < LENGTH:
        raise SystemExit("The answers were too short.")
    return tokens[:LENGTH]


@torch.no_grad()
def print_divergences(pte: str, tokens: list[int], context: int) -> None:
    got = torch.from_numpy(sessions.logits_after(pte, tokens, range(1, LENGTH + 1)))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    original = model(torch.tensor([tokens])).logits[0]
    keys, kept = torch.arange(LENGTH), kept_tokens(context)
    ages = keys[:, None] - keys
    mask = torch.where((ages >= 0) & ((keys < kept) | (ages < context - kept)), 0.0, -torch.inf)
    forgetting = model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0]
    inside, last = slice(context - JUDGED, context), slice(-JUDGED, None)
    for name, logits, wanted in (
        ("The file from the original, inside the context", got[inside], original[inside]),
        ("The file from the original, at the end", got[last], original[last]),
        ("Float32 that forgets alike from the original, at the end", forgetting[last], original[last]),
        ("The file from float32 that forgets alike, at the end", got[last], forgetting[last]),
    ):
        close = Closeness.of(logits, wanted)
        print(f"{name}: {close.divergence:.3f} nats, the same top token at {close.same_top_token:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pte")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    stock_runtime.set_threads(1)
    print_divergences(arguments.pte, chat(arguments.pte), tools.inspect(arguments.pte).language_model.context)


if __name__ == "__main__":
    main()
