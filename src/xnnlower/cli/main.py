"""Runs one command and chooses the exit status."""

import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console

from xnnlower import tools
from xnnlower.cli import llm, tasks
from xnnlower.cli.arguments import build_parser
from xnnlower.cli.rendering import Parts, render
from xnnlower.cli.terminal import consoles, showing_progress, text
from xnnlower.support.errors import CheckFailed, ToolError, one_line
from xnnlower.support.report import Report
from xnnlower.support.termination import Terminated, unwinding_on_termination

_CHECK_FAILED = 1
_BAD_INPUT = 2
_SIGNALLED = 128  # Plus the signal's number, as a shell has it.


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(build_parser(tasks.add_commands, llm.add_commands).parse_args(argv))
    debug = options.pop("debug", False)
    with unwinding_on_termination(), consoles(keep_noise=debug) as (results, messages):
        try:
            return _run(options, results, messages)
        except KeyboardInterrupt:
            return _SIGNALLED + signal.SIGINT
        except Terminated as terminated:
            return _SIGNALLED + terminated.number
        except Exception as error:
            if debug:
                traceback.print_exc()
            cause = error if isinstance(error, ToolError) else f"{one_line(error)} (--debug shows where)"
            messages.print(text("xnnlower: error: ", "bold red") + text(cause, "not bold default"))
            return _CHECK_FAILED if isinstance(error, CheckFailed) else _BAD_INPUT


def _run(options: dict[str, Any], results: Console, messages: Console) -> int:
    command, render_report = options.pop("command"), options.pop("render", render)
    as_json, strict, every_row = (options.pop(name, False) for name in ("json", "strict", "all"))

    def show(report: Report, render: Callable[[Any, bool], Parts]) -> None:
        for note in report.notes:
            messages.print(text(f"note: {note}", "yellow"))
        for warning in report.warnings:
            messages.print(text(f"warning: {warning}", "bold red"))
        if as_json:
            results.out(report.to_json())
        else:
            for part in render(report, every_row):
                results.print(part)

    try:
        with showing_progress(messages) as progress:
            if command != "inspect":
                options["progress"] = progress
            call = options.pop("call", None)  # A command that prints as it runs needs the console.
            report = call(None if as_json else results, **options) if call else getattr(tools, command)(**options)
    except CheckFailed as error:
        show(error.report, render)
        raise
    show(report, render_report)
    failed = (command == "verify" and not report.passed) or (strict and not report.fully_delegated)
    return _CHECK_FAILED if failed else 0
