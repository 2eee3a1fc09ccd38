"""A chat far past a file's context on ExecuTorch's runner, and what the ability to forget costs inside the context.

xnnlower llm HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pte --context 256
python -m benchmarks.llm_chat smol.pte [--against EARLIER.pte]
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.llm import MODEL, feed
from xnnlower import tools
from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.caching import kept_tokens
from xnnlower.judging.logits import Closeness
from xnnlower.stock import runtime as stock_runtime

LENGTH, JUDGED, ANSWER, ROUNDS = 1500, 200, 100, 60
SUBJECTS = (
    *("rainbows", "the Roman Empire", "baking bread", "black holes", "learning the piano", "vaccines", "chess"),
    *("volcanoes", "saving money", "honeybees", "the printing press", "tides", "sleep", "bicycles", "coffee"),
    *("glaciers", "photography", "whales", "electric cars", "gardening"),
)
PHASES = {  # Each call's first position and number of tokens.
    "prompt of 128": [(0, 128)],
    "decoding after 16": [(16 + step, 1) for step in range(8)],
    "decoding after 240": [(240 + step, 1) for step in range(8)],
}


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
    mask = torch.where((ages >= 0) & ((keys < kept) | (ages <= context - kept)), 0.0, -torch.inf)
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


def print_time_ratios(pte: str, earlier: str) -> None:
    """By CPU time on one thread. The files take turns, and each goes first in half of the rounds."""
    pair = [sessions.Session(pte), sessions.Session(earlier)]
    for session in pair:
        feed(session, [(0, 128), (128, 128)])
    for phase, calls in PHASES.items():
        ratios = []
        for turn in range(ROUNDS):
            seconds = [0.0, 0.0]
            for index in (turn % 2, 1 - turn % 2):
                start = time.process_time()
                feed(pair[index], calls)
                seconds[index] = time.process_time() - start
            ratios.append(seconds[0] / seconds[1])
        low, median, high = statistics.quantiles(ratios)
        print(f"{phase}: {median:.3f} of the earlier file's time (quartiles {low:.3f} and {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pte")
    parser.add_argument("--against", metavar="PTE", help="the same model in a file that does not forget")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    stock_runtime.set_threads(1)
    print_divergences(arguments.pte, chat(arguments.pte), tools.inspect(arguments.pte).language_model.context)
    if arguments.against:
        print_time_ratios(arguments.pte, arguments.against)


if __name__ == "__main__":
    main()
