"""The folder beside a model's file that holds its tokenizer and chat template."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from xnnlower.llm import running
from xnnlower.llm.files import tokenizer_folder
from xnnlower.llm.texts import held_out_text
from xnnlower.stock.process import RuntimeFailure, StockProcess
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

TOKENIZER_FILE = "tokenizer.json"


def check_folder(output: FilePath, model: FilePath) -> None:
    """Fail before the work starts if the tokenizer could not be saved, or would overwrite the model's own."""
    folder = tokenizer_folder(output)
    if folder == Path(output) or (folder.exists() and not folder.is_dir()):
        raise ToolError(f"can't save the tokenizer in the folder {folder}: a file has that name")
    if folder.resolve() == Path(model).resolve():
        raise ToolError(f"can't save the tokenizer in {folder}: it is also an input of this command")


def save_tokenizer(tokenizer: Any, folder: Path, process: StockProcess, notes: list[str]) -> None:
    """The runner has an implementation of its own, which lacks some of Hugging Face's parts. So it is tried here."""
    with failing_as("can't save the tokenizer"):
        tokenizer.save_pretrained(folder)
    if not (folder / TOKENIZER_FILE).is_file():
        raise ToolError(f"the tokenizer has no {TOKENIZER_FILE} form, which ExecuTorch's runner needs")
    text = held_out_text()
    try:
        tokens = process.call("apply", running.encoded, str((folder / TOKENIZER_FILE).resolve()), text)
    except RuntimeFailure as failure:
        raise ToolError(f"ExecuTorch's runner can't use the model's tokenizer: {failure}") from failure
    if tokens != tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]:
        notes.append(
            "ExecuTorch's runner splits text into other tokens than transformers does, which can hurt answers."
        )


def install_tokenizer(draft: Path, folder: Path) -> None:
    """Whatever else the folder holds stays, except an earlier model's chat template."""
    with failing_as(f"can't write in the folder {folder}"):
        shutil.copytree(draft, folder, dirs_exist_ok=True)
        if not (draft / "chat_template.jinja").exists():
            (folder / "chat_template.jinja").unlink(missing_ok=True)
