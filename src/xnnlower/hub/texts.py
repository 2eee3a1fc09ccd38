"""The token sequences that a model is calibrated on, and those that it is judged on."""

import importlib.resources
import json
import re
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import GenerationConfig

from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

_SAMPLE_LENGTH = 512
_FEWEST_TOKENS, _MOST_TOKENS = 256, 16384
_CHAT_EVERY = 3
_OWN_SAMPLES, _OWN_LENGTH, _CUE_LENGTH = 32, 192, 6
OWN_TOKENS = _OWN_SAMPLES * _OWN_LENGTH
_PROBES = (
    "The cat sat on the mat.",
    "Où est le café ? Ça va, Günther, señor.",
    "안녕하세요, 세계",
    "ありがとうございます。ガイド、東京",
    "Привет, мир! Tiếng Việt, नमस्ते, مرحبا",
    "🙂 ok 👍🏽👨\u200d👩\u200d👧",
    " one space first",
    "   runs  of    spaces   ",
    " ",
    "x = 1\n    y  = 2\n\n\tz\r\n",
    "I'm sure THEY'LL pay $1234567.89, won't they?!",
    "ﬁve m² \uff21\xa0b\u3000c",
)


def calibration_samples(tokenizer: Any, path: FilePath | None, context: int, notes: list[str]) -> list[torch.Tensor]:
    """Each is [1, length]. If the model has a chat template, some are dressed in it, as its real prompts will be."""
    tokens = _encoded(tokenizer, _shipped("calibration.txt") if path is None else _read(path))
    if len(tokens) < _FEWEST_TOKENS:
        raise ToolError(f"the calibration text has {len(tokens)} tokens, and at least {_FEWEST_TOKENS} are needed")
    length = min(_SAMPLE_LENGTH, context)
    pieces = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    if len(tokens) > _MOST_TOKENS:
        count = _MOST_TOKENS // length
        pieces = [pieces[i * len(pieces) // count] for i in range(count)]
        notes.append(f"Calibration used {count * length} of the text's {len(tokens)} tokens, spread evenly over it.")
    samples = [
        (i % _CHAT_EVERY == _CHAT_EVERY - 1 and _as_chat(tokenizer, piece)) or opening_tokens(tokenizer) + piece
        for i, piece in enumerate(pieces)
    ]
    return [torch.tensor([sample[:context]]) for sample in samples]


def own_samples(model: Any, tokenizer: Any, cues: list[torch.Tensor], context: int) -> list[torch.Tensor]:
    """What the model writes after a few tokens from many places in `cues`. It is like what it was trained on."""
    windows = torch.cat(cues, 1)[0].unfold(0, _CUE_LENGTH, 1)
    picked = windows[torch.linspace(0, len(windows) - 1, _OWN_SAMPLES).long()].tolist()
    starts = torch.tensor([opening_tokens(tokenizer) + cue for cue in picked])
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=min(_OWN_LENGTH, context))
    with torch.random.fork_rng(devices=[]), failing_as("it can't write text in transformers; give --calibration"):
        torch.default_generator.manual_seed(0)
        return list(model.generate(starts, attention_mask=torch.ones_like(starts))[:, None])


def held_out_sample(tokenizer: Any, context: int) -> torch.Tensor:
    tokens = opening_tokens(tokenizer) + _encoded(tokenizer, held_out_text())
    return torch.tensor([tokens[: min(_SAMPLE_LENGTH, context)]])


def held_out_text() -> str:
    return _shipped("held_out.txt")


def tokenizer_probes(tokenizer: Any) -> list[str]:
    """Short texts, on which two implementations of a tokenizer are likely to differ if they ever do."""
    names = [token.content for token in tokenizer.added_tokens_decoder.values()]
    around = [text for name in names for text in (f"{name}a{name}{name}", f"a {name} b {name}\nc")]
    return [*_PROBES, *around, *re.split(r"(?<=[.\n])(?=\s)", held_out_text())]


def _as_chat(tokenizer: Any, tokens: list[int]) -> list[int]:
    if not tokenizer.chat_template:
        return []
    cut = len(tokens) // 4
    turns = {"user": tokens[:cut], "assistant": tokens[cut:]}
    chat = [{"role": role, "content": tokenizer.decode(turn)} for role, turn in turns.items()]
    try:
        return _encoded(tokenizer, tokenizer.apply_chat_template(chat, tokenize=False))
    except jinja2.TemplateError:  # It wants more than a plain exchange.
        return []


def opening_tokens(tokenizer: Any) -> list[int]:
    """The token that the tokenizer starts every text with, if it has one."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def _encoded(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _shipped(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _read(path: FilePath) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise ToolError(f"can't read the calibration text {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ToolError(
            f"the calibration text {path} is not UTF-8, from byte {error.start} on; save it as UTF-8"
        ) from error
