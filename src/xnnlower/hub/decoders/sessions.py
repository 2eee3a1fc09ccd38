"""Runs a language model's file on ExecuTorch's runtime. These functions are called in a StockProcess."""

import dataclasses
import json
import queue
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xnnlower.hub.decoders.files import DECODER, EMBEDDING, TOKENIZER_FILE, VISION, LanguageModel, token_ids
from xnnlower.hub.dependencies import require_attention_kernels
from xnnlower.runtime.timing import seconds_taken
from xnnlower.stock import runtime as stock_runtime

# A prompt for the multimodal runner: runs of tokens, and frames of uint8[height, width, 3].
Parts = Sequence[list[int] | np.ndarray]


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


class Tokenizer:
    """The runner's own."""

    def __init__(self, file: str) -> None:
        from pytorch_tokenizers import CppHFTokenizer  # type: ignore[import-untyped]

        self._native = CppHFTokenizer()
        self._native.load(file)
        self.size: int = self._native.vocab_size()

    def encode(self, text: str) -> list[int]:
        return list(self._native.encode(text, 0, 0))

    def decode(self, token: int) -> bytes:
        try:
            return self._native.decode(token).encode()
        except UnicodeDecodeError as error:  # The token is part of a character.
            return error.object


def round_trips(tokenizer_file: str, texts: Sequence[str]) -> list[tuple[list[int], str]]:
    """Each text's tokens, and what an app shows when it gets them one at a time."""
    tokenizer = Tokenizer(tokenizer_file)
    encoded = map(tokenizer.encode, texts)
    return [(tokens, b"".join(map(tokenizer.decode, tokens)).decode(errors="replace")) for tokens in encoded]


@dataclasses.dataclass(frozen=True)
class Piece:
    token: int
    data: bytes  # What the app gets for it.
    seconds: float  # Since the runner was given the prompt.


class Chat:
    """One runner, which gets turn after turn as on an app's screen."""

    def __init__(self, path: str, tokenizer_file: str, end_tokens: Sequence[int], sees: bool = False) -> None:
        from executorch.extension.llm.runner import GenerationConfig, MultimodalRunner, TextLLMRunner

        require_attention_kernels()
        stored = json.loads(Path(tokenizer_file).read_bytes())
        self._tokenizer, self._ids, self._end_tokens = Tokenizer(tokenizer_file), token_ids(stored), end_tokens
        # Python's binding of the runner fails on part of a character. With no decoder, it gives the tokens' names.
        with tempfile.TemporaryDirectory(prefix="xnnlower-") as folder:
            copy = Path(folder, TOKENIZER_FILE)
            copy.write_text(json.dumps(stored | {"decoder": None}))
            self._runner = (MultimodalRunner if sees else TextLLMRunner)(path, str(copy))
        # Loads the weights, which would otherwise count as the prompt's time.
        self._runner.generate(
            _for_runner([self.encode("a")] if sees else "a"), GenerationConfig(echo=False, max_new_tokens=1)
        )
        self._runner.reset()
        # What the runner's thread has made and the caller has not fetched. A turn ends in None, or what went wrong.
        self._pieces: queue.Queue[Piece | Exception | None] = queue.Queue()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def ask(self, prompt: str | Parts, most_tokens: int, temperature: float) -> None:
        threading.Thread(target=self._answer, args=(prompt, most_tokens, temperature), daemon=True).start()

    def next_piece(self) -> Piece | None:
        piece = self._pieces.get()
        if isinstance(piece, Exception):
            raise piece
        return piece

    def _answer(self, prompt: str | Parts, most_tokens: int, temperature: float) -> None:
        from executorch.extension.llm.runner import GenerationConfig

        def take(name: str) -> None:
            tokens.append(token := self._ids[name])
            self._pieces.put(Piece(token, self._tokenizer.decode(token), time.perf_counter() - start))
            if tokens[0] in self._end_tokens:  # The runner overlooks an end that comes first. It stops one token later.
                self._runner.stop()

        torch.set_num_threads(1)  # ExecuTorch's attention calls torch's BLAS, which would start threads of its own.
        tokens: list[int] = []
        config = GenerationConfig(echo=False, max_new_tokens=most_tokens, temperature=temperature)
        start = time.perf_counter()
        try:
            self._runner.generate(_for_runner(prompt), config, take)
            self._pieces.put(None)
        except Exception as error:
            self._pieces.put(error)


def _planes(frame: np.ndarray) -> torch.Tensor:
    return torch.tensor(frame).permute(2, 0, 1).contiguous()[None]


def _for_runner(prompt: str | Parts) -> Any:
    from executorch.extension.llm.runner import make_image_input, make_token_input

    if isinstance(prompt, str):
        return prompt
    return [make_token_input(part) if isinstance(part, list) else make_image_input(_planes(part)) for part in prompt]


def try_image(path: str, tokenizer_file: str, form: LanguageModel, parts: Parts) -> tuple[np.ndarray, int]:
    """The logits after each part, and the token that the multimodal runner picks after them all."""
    require_attention_kernels()
    module, position, logits = stock_runtime.load_module(path), 0, []
    for part in parts:
        method, given = (EMBEDDING, torch.tensor([part])) if isinstance(part, list) else (VISION, _planes(part))
        (embeddings,) = module.run_method(method, [given])
        logits.append(module.run_method(DECODER, [embeddings, torch.tensor([position])])[0].flatten().numpy())
        position += embeddings.shape[1]
    del module
    chat = Chat(path, tokenizer_file, form.end_tokens, sees=True)
    chat.ask(parts, 1, 0.0)
    first, *_ = iter(chat.next_piece, None)
    return np.stack(logits), first.token


_chat: Chat


def open_chat(*arguments: Any) -> None:
    global _chat
    _chat = Chat(*arguments)


def in_chat(method: str, *arguments: Any) -> Any:
    return getattr(_chat, method)(*arguments)


def fault_in_runner(path: str, tokenizer_file: str, form: LanguageModel) -> str:
    """What an app would find wrong with the file, apart from its logits."""
    if (size := Tokenizer(tokenizer_file).size) > form.vocabulary:
        return f"the runner would sample {size} tokens from its {form.vocabulary} logits"
    chat, session = Chat(path, tokenizer_file, form.end_tokens), Session(path)
    chat.ask("It", 1, 0.0)
    (piece,) = iter(chat.next_piece, None)
    if piece.token != session.step(chat.encode("It"), 0).argmax():
        return "the runner does not pick its likeliest token"
    if not session.step([0], form.positions - 1).isfinite().all():
        return "its logits are NaN or infinite at its last position"
    try:
        session.step([0], form.positions)
    except RuntimeError:
        return ""
    return f"it gives no error past its {form.positions} positions"
