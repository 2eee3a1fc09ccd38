"""`xnnlower generate`: text from a language model's file, by the runner that apps use."""

import codecs
import dataclasses
import functools
import json
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.files import TOKENIZER_FILE, LanguageModel, Sight, tokenizer_folder
from xnnlower.hub.dependencies import require_for_decoders
from xnnlower.hub.tasks.forms import LARGEST_SIDE, SMALLEST_SIDE, Medium
from xnnlower.hub.tasks.inputs import read, within
from xnnlower.hub.texts import opening_tokens
from xnnlower.loading.pte_files import reading_files
from xnnlower.serialization.program import Program
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress, Report, no_progress


@dataclasses.dataclass(frozen=True)
class Turn:
    given: list[int]  # The prompt's tokens, with those of the chat template.
    text: str
    tokens: list[int]  # The new ones, with the end token if one came.


@dataclasses.dataclass(frozen=True)
class Generation(Report):
    """All but `turns` is of the last turn."""

    text: str
    tokens: list[int]
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float | None  # None if there was only one, which comes with the prompt.
    turns: list[Turn] = dataclasses.field(default_factory=list)


def generate(
    pte: FilePath,
    prompt: str | Iterable[str],
    *,
    image: FilePath | Sequence[FilePath] = (),
    system: str | None = None,
    raw: bool = False,
    max_tokens: int = 256,
    temperature: float = 0.0,
    tokenizer: FilePath | None = None,
    threads: int = 1,
    on_text: Callable[[str], None] = no_progress,
    progress: Progress = no_progress,
) -> Generation:
    """Answer the prompt, or with `raw` or no chat template, continue it. `on_text` gets the text as it comes.

    Several prompts are the turns of one chat. Each is asked for only when the one before it has been answered.
    Images come before the first one's text.
    """
    if not 0 <= temperature <= 1:
        raise ToolError(f"ExecuTorch's runner takes a temperature from 0 to 1, not {temperature}")
    if max_tokens < 1:
        raise ToolError(f"max_tokens must be at least 1, not {max_tokens}")
    with reading_files():
        model = LanguageModel.of(program := read_pte(pte))
    if model is None:
        raise ToolError(f"{pte} is not a language model for ExecuTorch's runner; `xnnlower llm` writes one")
    file = _tokenizer_file(tokenizer_folder(pte) if tokenizer is None else Path(tokenizer))
    notes: list[str] = []
    sight, frames = Sight.of(program), _frames(image, program, notes)
    if frames:  # The multimodal runner stops at the end of the context.
        model = dataclasses.replace(model, positions=model.context)

    with StockProcess(threads) as process:
        progress("Loading the model")
        template = _Template(_open_tokenizer(file, notes), system, raw, sight)
        files = os.path.abspath(pte), os.path.abspath(file)
        process.call("apply", sessions.open_chat, *files, model.end_tokens, bool(frames))
        chat = functools.partial(process.call, "apply", sessions.in_chat)
        turns: list[Turn] = []
        position, unread = 0, ""
        for each in [prompt] if isinstance(prompt, str) else prompt:
            text = unread + template.following(each) if turns else template.first(each, len(frames))
            given, asked = chat("encode", text), text
            if sight and frames:
                given, asked = _with_images(text, [] if turns else frames, sight, functools.partial(chat, "encode"))
            _check_prompt(given, position, model, file)
            position += len(given)
            most = min(max_tokens, model.context, model.positions - position)
            chat("ask", asked, most, temperature)
            pieces, answer = _answer(iter(functools.partial(chat, "next_piece"), None), model, on_text)
            position += len(pieces) - 1
            if pieces[0].token in model.end_tokens:
                del pieces[1:]
            turns.append(Turn(given, answer, [piece.token for piece in pieces]))
            # The runner never feeds a turn's last token to the model. If that ends the turn, the template has it too.
            ended = pieces[-1].token in model.end_tokens
            unread = "" if ended else pieces[-1].data.decode(errors="ignore")
            if not ended and (note := f"The text was cut off at {_limit(most, max_tokens, model)}.") not in notes:
                notes.append(note)
    if not turns:
        raise ToolError("there is no prompt")
    if position > model.context:
        notes.append(f"The chat outgrew the context of {model.context} tokens, so the model forgot its older part.")
    first, last = pieces[0].seconds, pieces[-1].seconds
    speed = (len(pieces) - 1) / (last - first) if len(pieces) > 1 else None
    return Generation(answer, turns[-1].tokens, len(given), len(given) / first, speed, turns, notes=notes)


def _frames(images: FilePath | Sequence[FilePath], program: Program, notes: list[str]) -> list[np.ndarray]:
    paths = [images] if isinstance(images, str | os.PathLike) else images
    if paths and not Sight.of(program):
        raise ToolError("this file takes no images; `xnnlower llm` says why when it leaves a vision tower out")
    return [within(read(Path(path), Medium.PHOTOGRAPH, None, notes), SMALLEST_SIDE, LARGEST_SIDE) for path in paths]


def _with_images(
    text: str, frames: list[np.ndarray], sight: Sight, encode: Callable[[str], list[int]]
) -> tuple[list[int], Any]:
    """The prompt's tokens, and its parts for the multimodal runner."""
    texts, given, parts = text.split(sight.marker, len(frames)), list[int](), list[Any]()
    if len(texts) <= len(frames):
        raise ToolError(f"the chat template has a place for {len(texts) - 1} of the {len(frames)} images")
    for number, between in enumerate(texts):
        has_image = number < len(frames)
        tokens = encode(sight.closing * bool(number) + between + sight.opening * has_image)
        parts += [tokens[start : start + sight.piece] for start in range(0, len(tokens), sight.piece)]
        parts += frames[number : number + 1]
        given += tokens + [sight.token] * sight.length * has_image
    return given, parts


def _answer(
    coming: Iterable[sessions.Piece], model: LanguageModel, on_text: Callable[[str], None]
) -> tuple[list[sessions.Piece], str]:
    """Like an app, this shows a character once all of its bytes have come."""
    pieces, answer, ended = [], "", False
    characters = codecs.getincrementaldecoder("utf-8")("replace")
    for piece in coming:
        pieces.append(piece)
        ended |= piece.token in model.end_tokens
        if not ended and (part := characters.decode(piece.data)):
            answer += part
            on_text(part)
    return pieces, answer


def _limit(most: int, max_tokens: int, model: LanguageModel) -> str:
    if most == max_tokens:
        return f"the limit of {most} tokens"
    if most == model.context or model.positions == model.context:
        return f"the end of the context, {model.context} tokens"
    return f"the end of the model's {model.positions} positions"


def _tokenizer_file(place: Path) -> Path:
    file = place if place.name == TOKENIZER_FILE else place / TOKENIZER_FILE
    if not file.is_file():
        raise ToolError(f"there is no {file}; --tokenizer names the folder that has the model's {TOKENIZER_FILE}")
    return file


def _open_tokenizer(file: Path, notes: list[str]) -> Any:
    require_for_decoders("transformers")
    from transformers import AutoTokenizer

    from xnnlower.hub.tokenizer_rewriting import for_runner

    with failing_as(f"can't open the tokenizer in {file.parent}"):
        tokenizer = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        if for_runner(stored := json.loads(file.read_bytes())) != stored:
            notes.append(f"The runner gets parts of {file} wrong, here as in an app. `xnnlower llm` rewrites them.")
    return tokenizer


class _Template:
    """The text that an app gives the runner for each turn."""

    def __init__(self, tokenizer: Any, system: str | None, raw: bool, sight: Sight | None) -> None:
        self._sight = sight
        self._tokenizer, self._is_chat = tokenizer, bool(tokenizer.chat_template) and not raw
        if system is not None and not self._is_chat:
            reason = "--raw omits it" if raw else "there is none"
            raise ToolError(f"a system message needs a chat template, and {reason}")
        self._opening = [] if system is None else [("system", system)]

    def first(self, prompt: str, images: int) -> str:
        if self._is_chat:
            return self._rendered([("user", prompt)], images)
        markers = self._sight.marker * images if self._sight else ""
        return "".join(self._tokenizer.convert_ids_to_tokens(opening_tokens(self._tokenizer))) + markers + prompt

    def following(self, prompt: str) -> str:
        """All that comes after an answer's own text. A template may trim or rewrite a real answer, so none is used."""
        if not self._is_chat:
            return prompt
        answer = uuid.uuid4().hex
        _, found, rest = self._rendered([("user", "Hello"), ("assistant", answer), ("user", prompt)]).partition(answer)
        if not found:
            raise ToolError("the chat template leaves out earlier answers, so a chat can have only one turn")
        return rest

    def _rendered(self, messages: list[tuple[str, str]], images: int = 0) -> str:
        chat: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in self._opening + messages]
        for message in chat if self._sight else ():
            pictures = [{"type": "image"}] * images * (message is chat[-1])
            message["content"] = [*pictures, {"type": "text", "text": message["content"]}]
        with failing_as("the chat template refuses the prompt"):
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))


def _check_prompt(tokens: list[int], position: int, model: LanguageModel, tokenizer_file: Path) -> None:
    if not tokens:
        raise ToolError("the prompt is empty")
    if len(tokens) >= model.context:
        raise ToolError(
            f"the prompt has {len(tokens)} tokens, and the runner takes fewer than the file's context of "
            f"{model.context}; shorten it, or export with a larger --context"
        )
    if position + len(tokens) >= model.positions:
        raise ToolError(
            f"the chat has reached {position + len(tokens)} tokens, and the file has {model.positions} positions; "
            "start a new chat"
        )
    if max(tokens) >= model.vocabulary:
        raise ToolError(f"{tokenizer_file} gives token {max(tokens)}, and the model has only {model.vocabulary}")
