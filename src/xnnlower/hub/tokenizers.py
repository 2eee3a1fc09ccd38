"""The folder beside a model's file that holds its tokenizer and chat template."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.files import TOKENIZER_FILE, token_ids, tokenizer_folder
from xnnlower.hub.texts import tokenizer_probes
from xnnlower.stock.process import RuntimeFailure, StockProcess
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

_REFUSAL = "ExecuTorch's runner can't use the model's tokenizer"
_LOGGED_ERROR = re.compile(r"^E tokenizers:\S+ (.+)", re.MULTILINE)


def check_folder(output: FilePath, model: FilePath) -> None:
    """Fail before the work starts if the tokenizer could not be saved, or would overwrite the model's own."""
    folder = tokenizer_folder(output)
    if folder == Path(output) or (folder.exists() and not folder.is_dir()):
        raise ToolError(f"can't save the tokenizer in the folder {folder}: a file has that name")
    if folder.resolve() == Path(model).resolve():
        raise ToolError(f"can't save the tokenizer in {folder}: it is also an input of this command")


def save_tokenizer(tokenizer: Any, rows: int, folder: Path, process: StockProcess, notes: list[str]) -> list[int]:
    """In a form with which the runner gives transformers' tokens and text. Returns the ids of all tokens.

    Added tokens past the `rows` of the model's embedding are left out, since a prompt that spelled one would fail.
    """
    from xnnlower.hub.tokenizer_rewriting import composes, for_runner

    with failing_as("can't save the tokenizer"):
        tokenizer.save_pretrained(folder)
    if not (file := folder / TOKENIZER_FILE).is_file():
        raise ToolError(f"the tokenizer has no {TOKENIZER_FILE} form, which ExecuTorch's runner needs")
    stored = json.loads(file.read_bytes())
    if (kind := stored["model"]["type"]) != "BPE":
        raise ToolError(f"{_REFUSAL}: it is a {kind} model, and the runner has only BPE")
    unknown = [token["content"] for token in stored["added_tokens"] if token["id"] >= rows]
    stored["added_tokens"] = [token for token in stored["added_tokens"] if token["id"] < rows]
    file.write_text(json.dumps(for_runner(stored), ensure_ascii=False), encoding="utf-8")
    probes = [text for text in tokenizer_probes(tokenizer) if not any(name in text for name in unknown)]
    _try_in_runner(tokenizer, probes, file, process)
    if unknown:
        notes.append(f"Added tokens that the model has no embedding for, such as {unknown[0]}, are plain text.")
    if composes(stored):
        notes.append("The runner can't compose Unicode. Typed text is composed already; give it other text in NFC.")
    return sorted(token_ids(stored).values())


def shown_by_runner(file: Path, tokens: Sequence[int], process: StockProcess) -> list[str]:
    """Each token by itself."""
    return list(_in_runner(process, _shown, str(file.resolve()), tokens))


def _shown(file: str, tokens: Sequence[int]) -> list[str]:
    tokenizer = sessions.Tokenizer(file)
    return [tokenizer.decode(token).decode(errors="replace") for token in tokens]


def _in_runner(process: StockProcess, *call: Any) -> Any:
    try:
        return process.call("apply", *call)
    except RuntimeFailure as failure:
        logged = _LOGGED_ERROR.search(process.log.read_text(errors="replace"))
        raise ToolError(f"{_REFUSAL}: {logged[1] if logged else failure}") from failure


def _try_in_runner(tokenizer: Any, probes: list[str], file: Path, process: StockProcess) -> None:
    trips = _in_runner(process, sessions.round_trips, str(file.resolve()), probes)
    for text, (tokens, shown) in zip(probes, trips, strict=True):
        expected = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if tokens != expected:
            got, wanted = map(tokenizer.convert_ids_to_tokens, (tokens, expected))
            raise ToolError(f"{_REFUSAL}: it splits {text!r} into {got}, and transformers into {wanted}")
        # One token at a time, nothing can know that a space is the text's first.
        if shown.lstrip(" ") != (whole := tokenizer.backend_tokenizer.decode(tokens, False)).lstrip(" "):
            raise ToolError(f"{_REFUSAL}: it shows {text!r} as {shown!r}, and transformers as {whole!r}")


def install_tokenizer(draft: Path, folder: Path) -> None:
    """Whatever else the folder holds stays, except an earlier model's chat template."""
    with failing_as(f"can't write in the folder {folder}"):
        shutil.copytree(draft, folder, dirs_exist_ok=True)
        if not (draft / "chat_template.jinja").exists():
            (folder / "chat_template.jinja").unlink(missing_ok=True)
