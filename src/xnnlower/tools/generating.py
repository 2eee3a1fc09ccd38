"""`xnnlower generate`: text from a language model's file, by the runner that apps use."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xnnlower.llm import running
from xnnlower.llm.files import LanguageModel, tokenizer_folder
from xnnlower.llm.needs import require_transformers
from xnnlower.llm.texts import opening_tokens
from xnnlower.llm.tokenizers import TOKENIZER_FILE
from xnnlower.loading.pte_files import reading_files
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, Report, no_progress


@dataclasses.dataclass(frozen=True)
class Generation(Report):
    text: str
    tokens: list[int]  # The new ones, with the end token if one came.
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float | None  # None if there was only one, which comes with the prompt.


def generate(
    pte: FilePath,
    prompt: str,
    *,
    system: str | None = None,
    raw: bool = False,
    max_tokens: int = 256,
    temperature: float = 0.0,
    tokenizer: FilePath | None = None,
    threads: int = 1,
    on_text: Callable[[str], None] = no_progress,
    progress: Progress = no_progress,
) -> Generation:
    """Answer the prompt, or with `raw` or no chat template, continue it. `on_text` gets the text as it comes."""
    if not 0 <= temperature <= 1:
        raise ToolError(f"ExecuTorch's runner takes a temperature from 0 to 1, not {temperature}")
    if max_tokens < 1:
        raise ToolError(f"max_tokens must be at least 1, not {max_tokens}")
    with reading_files():
        model = LanguageModel.of(read_pte(pte))
    if model is None:
        raise ToolError(f"{pte} is not a language model for ExecuTorch's runner; `xnnlower llm` writes one")
    file = _tokenizer_file(tokenizer_folder(pte) if tokenizer is None else Path(tokenizer))

    with StockProcess(threads) as process, tempfile.TemporaryDirectory(prefix="xnnlower-") as scratch:
        progress("Loading the model")
        require_transformers()
        from tokenizers.decoders import DecodeStream
        from transformers import AutoTokenizer

        with failing_as(f"can't open the tokenizer in {file.parent}"):
            words: Any = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        text = _full_prompt(words, prompt, system, raw)
        runner_file = _without_decoder(file, Path(scratch))
        given = process.call("apply", running.encoded, runner_file, text)
        _check_prompt(given, model, file)
        most = min(max_tokens, model.context - len(given))

        process.call("apply", running.start_generating, os.path.abspath(pte), runner_file, text, most, temperature)
        tokens, times, answer = [], [], ""
        stream = DecodeStream(given, skip_special_tokens=True)
        while piece := process.call("apply", running.next_piece):
            tokens.append(words.convert_tokens_to_ids(piece.text))
            times.append(piece.seconds)
            if tokens[-1] in model.end_tokens:  # The runner itself overlooks an end that comes first.
                break
            if part := stream.step(words.backend_tokenizer, tokens[-1]):
                answer += part
                on_text(part)

    notes = []
    if tokens[-1] not in model.end_tokens:
        limit = (
            f"the limit of {most} tokens" if most == max_tokens else f"the end of the context, {model.context} tokens"
        )
        notes.append(f"The text was cut off at {limit}.")
    speed = (len(tokens) - 1) / (times[-1] - times[0]) if len(tokens) > 1 else None
    return Generation(answer, tokens, len(given), len(given) / times[0], speed, notes=notes)


def _tokenizer_file(place: Path) -> Path:
    file = place if place.name == TOKENIZER_FILE else place / TOKENIZER_FILE
    if not file.is_file():
        raise ToolError(f"there is no {file}; --tokenizer names the folder that has the model's {TOKENIZER_FILE}")
    return file


def _full_prompt(tokenizer: Any, prompt: str, system: str | None, raw: bool) -> str:
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise ToolError(
                "a system message needs a chat template, and " + ("--raw omits it" if raw else "there is none")
            )
        return "".join(tokenizer.convert_ids_to_tokens(opening_tokens(tokenizer))) + prompt
    chat = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": prompt}]
    with failing_as("the chat template refuses the prompt"):
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))


def _check_prompt(tokens: list[int], model: LanguageModel, tokenizer_file: Path) -> None:
    if not tokens:
        raise ToolError("the prompt is empty")
    if len(tokens) >= model.context:
        raise ToolError(
            f"the prompt has {len(tokens)} tokens, and the file's context of {model.context} must hold the answer too; "
            "shorten it, or export with a larger --context"
        )
    if max(tokens) >= model.vocabulary:
        raise ToolError(f"{tokenizer_file} gives token {max(tokens)}, and the model has only {model.vocabulary}")


def _without_decoder(file: Path, folder: Path) -> str:
    """A copy with which the runner gives tokens by their names.

    A token's text can be part of a character, and the runner's Python binding fails on that.
    """
    copy = folder / TOKENIZER_FILE
    copy.write_text(json.dumps(json.loads(file.read_bytes()) | {"decoder": None}))
    return str(copy)
