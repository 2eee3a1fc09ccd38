"""`xnnlower predict`: the answer of a task's file, on ExecuTorch's runtime."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from xnnlower.hub.decoders.files import TOKENIZER_FILE, LanguageModel, tokenizer_folder
from xnnlower.hub.dependencies import require_for_tasks
from xnnlower.hub.tasks import inputs as reading
from xnnlower.hub.tasks.answering import THRESHOLD
from xnnlower.hub.tasks.asking import ask
from xnnlower.hub.tasks.forms import Form, Medium, Task
from xnnlower.judging.answers import Answer
from xnnlower.loading.pte_files import DataFiles, check_weights, listed, reading_files
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath, check_writable
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools import drawing


@dataclasses.dataclass(frozen=True)
class Prediction(Report):
    task: Task
    inputs: list[str]  # Paths and texts, or for reranking the documents. An array has its number.
    answers: list[Answer]  # One for each.
    saved_to: str | None


def predict(
    pte: FilePath,
    inputs: Any,
    output: FilePath | None = None,
    *,
    threshold: float | None = None,
    tokenizer: FilePath | None = None,
    data: DataFiles = None,
    threads: int = 1,
    progress: Progress = no_progress,
) -> Prediction:
    """Answer for photographs, recordings or texts. For boxes, masks and depth, `output` names a picture to draw."""
    data, notes = listed(data), list[str]()
    form = _form_of(pte, data)
    medium = form.task.medium
    if threshold is not None and not (form.task is Task.DETECTION and 0 <= threshold <= 1):
        raise ToolError("--threshold is the least score of a detector's box, from 0 to 1")
    items = reading.listed(inputs, medium, notes)
    if output is not None:
        drawing.check_drawable(form.task, len(items), output)
        check_writable(output, [pte, data, items])
    own = None if medium is Medium.PHOTOGRAPH else _tokenizer(Path(tokenizer or tokenizer_folder(pte)), form)
    with StockProcess(threads) as process:
        given = (reading.read(item, medium, form.sample_rate, notes) for item in items)
        least = THRESHOLD if threshold is None else threshold
        answers = list(ask(process, Bundle.of(pte, data), form, own, given, notes, least))
    if output is not None:
        drawing.save(reading.read(items[0], medium, None, []), answers[0], form.labels, output)
    names = [_name(item, number) for number, item in enumerate(items, 1)]
    saved_to = None if output is None else os.fspath(output)
    return Prediction(form.task, names, answers, saved_to, notes=list(dict.fromkeys(notes)))


def _form_of(pte: FilePath, data: list[FilePath]) -> Form:
    with reading_files():
        program = read_pte(pte)
        check_weights(pte, program, program.methods.values(), data)
    if form := Form.of(program):
        return form
    if LanguageModel.of(program):
        raise ToolError(f"{pte} is a language model, which `xnnlower generate` runs")
    raise ToolError(f"{pte} names no task, since `xnnlower export` did not write it; `xnnlower run` runs it on arrays")


def _tokenizer(path: Path, form: Form) -> Any:
    require_for_tasks("tokenizers")
    from tokenizers import Tokenizer

    file = path if path.is_file() else path / TOKENIZER_FILE
    if not file.is_file():
        raise ToolError(f"there is no tokenizer at {file}; keep it beside the file, or give it with --tokenizer")
    with failing_as(f"can't read the tokenizer {file}"):
        tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
    if form.task.medium is not Medium.RECORDING:  # The model's own may pad, or allow more than the file does.
        tokenizer.no_padding()
        tokenizer.enable_truncation(form.max_shape[1], direction=(tokenizer.truncation or {}).get("direction", "right"))
    return tokenizer


def _name(item: Any, number: int) -> str:
    if isinstance(item, tuple):
        return item[1]
    return os.fspath(item) if isinstance(item, str | Path) else str(number)
