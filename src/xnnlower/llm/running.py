"""Runs a language model's file on ExecuTorch's runtime. These functions are called in a StockProcess."""

from __future__ import annotations

import dataclasses
import queue
import statistics
import threading
import time
from collections.abc import Sequence

import numpy as np
import torch

from xnnlower.llm.needs import require_attention_kernels
from xnnlower.runtime.timing import seconds_taken
from xnnlower.stock import runtime as stock_runtime


class Session:
    """A loaded file with its cache."""

    def __init__(self, path: str) -> None:
        require_attention_kernels()
        self._forward = stock_runtime.load(path)

    def step(self, tokens: Sequence[int], position: int) -> torch.Tensor:
        """The logits after the last of the tokens, the first of which is at `position`."""
        (logits,) = self._forward(torch.tensor([tokens]), torch.tensor([position]))
        return logits.reshape(-1, logits.shape[-1])[-1]


def logits_after(path: str, tokens: Sequence[int], ends: Sequence[int]) -> np.ndarray:
    """Feed the tokens in pieces that stop at `ends`, and return the logits after each."""
    session = Session(path)
    pieces = zip([0, *ends], ends, strict=False)
    return np.stack([session.step(tokens[start:end], start).numpy() for start, end in pieces])


def seconds_of_calls(path: str, chunk: int, phases: Sequence[Sequence[tuple[int, int]]], runs: int) -> list[float]:
    """The median time of each phase, which is a list of calls, each a first position and a number of tokens."""
    session = Session(path)

    def seconds(calls: Sequence[tuple[int, int]]) -> float:
        return seconds_taken(lambda: [session.step([1] * count, position) for position, count in calls])

    end = max(position + count for calls in phases for position, count in calls)
    seconds([(start, min(chunk, end - start)) for start in range(0, end, chunk)])  # Fills the cache, and warms up.
    turns = [list(map(seconds, phases)) for _ in range(runs)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def encoded(tokenizer_file: str, text: str) -> list[int]:
    """By the runner's own tokenizer."""
    from pytorch_tokenizers import CppHFTokenizer  # type: ignore[import-untyped]

    tokenizer = CppHFTokenizer()
    tokenizer.load(tokenizer_file)
    return list(tokenizer.encode(text, 0, 0))


@dataclasses.dataclass(frozen=True)
class Piece:
    """A new token, and when it came, in seconds since the runner was given the prompt."""

    text: str
    seconds: float


# What the runner's thread has made and the caller has not fetched. The last item is None, or what went wrong.
_PIECES: queue.Queue[Piece | Exception | None] = queue.Queue()


def start_generating(path: str, tokenizer_file: str, prompt: str, most_tokens: int, temperature: float) -> None:
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    require_attention_kernels()
    runner = TextLLMRunner(path, tokenizer_file)
    # Loads the weights, which would otherwise count as the prompt's time.
    runner.generate("a", GenerationConfig(echo=False, max_new_tokens=1))
    runner.reset()

    def run() -> None:
        torch.set_num_threads(1)  # Attention calls torch's BLAS, which would start threads of its own in this new one.
        config, start = (
            GenerationConfig(echo=False, max_new_tokens=most_tokens, temperature=temperature),
            time.perf_counter(),
        )
        try:
            runner.generate(prompt, config, lambda text: _PIECES.put(Piece(text, time.perf_counter() - start)))
            _PIECES.put(None)
        except Exception as error:
            _PIECES.put(error)

    threading.Thread(target=run, daemon=True).start()


def next_piece() -> Piece | None:
    piece = _PIECES.get()
    if isinstance(piece, Exception):
        raise piece
    return piece
