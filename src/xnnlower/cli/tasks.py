"""The commands for pretrained models of images, text and speech, and how their reports read."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from xnnlower import tools
from xnnlower.cli import arguments, llm
from xnnlower.cli.rendering import Parts, counted, render
from xnnlower.cli.terminal import text
from xnnlower.hub.tasks.forms import Task
from xnnlower.judging import answers

if TYPE_CHECKING:  # Importing the reports would import torch.
    from xnnlower.tools.predicting import Prediction

_SHOWN_NUMBERS = 6


def add_commands(command: arguments.AddCommand) -> None:
    export = command("export", "Export a pretrained model with its preparation and decoding, and check its answers.")
    export.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    group = export.add_argument_group("task")
    names = [task.value for task in Task]
    group.add_argument("--task", choices=names, metavar="TASK", help=f"{', '.join(names)} (default: the model's own)")
    group.add_argument(
        "--inputs", nargs="+", metavar="INPUT", help="what to check on, as `predict` takes it (default: built-in ones)"
    )
    group.add_argument("--frame", type=_frame, metavar="WxH", help="the one size of frame to take (default: any)")
    group.add_argument("--language", help="the one that a speech model is to hear (default: it tells for itself)")
    group.add_argument("--max-length", type=arguments.count, metavar="N", help="the most tokens to read")
    group.add_argument("--max-new-tokens", type=arguments.count, metavar="N", help="the most tokens to write")
    group.add_argument(
        "--min-agreement",
        type=float,
        metavar="SHARE",
        help="the share of labels, boxes, pixels or words that --quantize auto must keep, such as 0.98",
    )
    group.add_argument("--trust-remote-code", action="store_true", help="let the model run code that it comes with")
    arguments.add_writing(export)
    arguments.add_lowering(export)
    export.set_defaults(render=_export)

    predict = command("predict", "Answer for a photograph, a recording or a text, with a file from `export`.")
    predict.add_argument("pte", metavar="PTE", help="a file from `xnnlower export`")
    predict.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="images, WAV files, folders of them, or texts. A reranker takes a query and then documents "
        "(default: lines of stdin)",
    )
    predict.add_argument("-o", "--output", metavar="PICTURE", help="draw the boxes, the masks or the depth")
    predict.add_argument("--threshold", type=float, metavar="X", help="the least score of a box (default: 0.5)")
    predict.add_argument("--tokenizer", metavar="FOLDER", help="where tokenizer.json is (default: beside the file)")
    arguments.add_running(predict)
    predict.set_defaults(call=_predict, render=_prediction)


def _frame(size: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+) ?[xX\u00d7] ?(\d+)", size)):
        raise argparse.ArgumentTypeError(f"{size!r} is not a width and a height, such as 640x480")
    return int(match[1]), int(match[2])


def _export(report: Any, every_row: bool) -> Parts:
    if not hasattr(report, "lowering"):
        yield from llm.render_export(report, every_row)
        return
    yield from render(report.lowering, every_row)
    if report.agreement:
        said = f"Against transformers on {counted(report.agreement.inputs, 'input')}: {report.agreement}."
        yield text(said, "yellow" if report.warnings else "green")
    beside = f", with its tokenizer in {report.tokenizer}" if report.tokenizer else ""
    yield text(f"The file is for {report.form.task}{beside}. `xnnlower predict` tries it.")
    for language, code in (("Kotlin", report.kotlin), ("Swift", report.swift)):
        yield ""
        yield text(language, "bold")
        yield from (text(f"  {line}", "cyan") for line in code.split("\n"))


def _predict(console: Console | None, inputs: Sequence[str] = (), **options: Any) -> Prediction:
    if not inputs and not sys.stdin.isatty():
        inputs = [line for line in sys.stdin.read().removeprefix("\ufeff").splitlines() if line.strip()]
    return tools.predict(inputs=inputs, **options)


def _prediction(report: Prediction, every_row: bool) -> Parts:
    pairs: list[tuple[str, Any]] = list(zip(report.inputs, report.answers, strict=True))
    if report.task is Task.RERANKING:
        yield from (text(f"{x.score:<10.4g} {name}") for name, x in sorted(pairs, key=lambda pair: -pair[1].score))
        return
    for number, (name, answer) in enumerate(pairs):
        lines = list(_lines(answer))
        if isinstance(answer, answers.Embedding) and number:
            lines.append(f"Cosine to the first: {answer.cosine(pairs[0][1]):.4f}")
        if len(pairs) > 1:
            yield text(name, "bold")
        yield from (text("  " * (len(pairs) > 1) + line) for line in lines)
    if report.saved_to:
        yield text(f"Wrote {report.saved_to}", "bold")


def _lines(answer: answers.Answer) -> Iterator[str]:
    match answer:
        case answers.Classes(labels):
            are_shares = all(0 <= each.score <= 1 for each in labels)
            yield from (f"{each.score:{'6.1%' if are_shares else '8.4g'}}  {each.label}" for each in labels)
        case answers.Boxes(boxes):
            for box in boxes:
                left, top, right, bottom = map(round, box.corners)
                yield f"{box.score:6.1%}  {box.label}, from ({left}, {top}) to ({right}, {bottom})"
            yield from [] if boxes else ["No objects."]
        case answers.Segments(segments):
            yield from (f"{each.score:6.1%}  {each.label}" for each in segments)
        case answers.Depth(least, median, most):
            yield f"Depth from {least:.4g} to {most:.4g}, with a median of {median:.4g}, in the model's own unit."
        case answers.Entities(entities):
            yield from [f"{each.score:6.1%}  {each.label}  {each.text}" for each in entities] or ["No entities."]
        case answers.Embedding(values):
            yield f"{len(values)} numbers: {' '.join(f'{x:.4f}' for x in values[:_SHOWN_NUMBERS])} ... (--json has all)"
        case answers.Words(words):
            yield from words.split("\n")
