"""The command's two streams. Whatever else writes to them, Python or native code, is dropped."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from xnnlower.support.report import Progress

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 200


def text(content: object, style: str = "") -> Text:
    """Names from a user's model are shown as they are: neither rich's markup nor the terminal's escapes apply."""
    return Text(_CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(content)), style)


@contextlib.contextmanager
def consoles(keep_noise: bool) -> Iterator[tuple[Console, Console]]:
    """Consoles on the real stdout and stderr. With `keep_noise`, all other output goes to stderr."""
    with contextlib.ExitStack() as stack:
        results, messages = (stack.enter_context(_console(descriptor)) for descriptor in (1, 2))
        noise = messages.file if keep_noise else stack.enter_context(open(os.devnull, "w", errors="replace"))
        for descriptor, console in ((1, results), (2, messages)):
            stack.callback(os.dup2, console.file.fileno(), descriptor)
            os.dup2(noise.fileno(), descriptor)
        # What Python has buffered by the end must not come out once the streams are back.
        stack.callback(sys.stdout.flush)
        stack.callback(sys.stderr.flush)
        yield results, messages


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader such as `head` has left. The command still does its work, and keeps its exit status."""
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


@contextlib.contextmanager
def _console(descriptor: int) -> Iterator[Console]:
    with open(os.dup(descriptor), "w", errors="backslashreplace") as file:
        width = None if file.isatty() else _PIPE_WIDTH
        yield _Console(file=file, width=width, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def showing_progress(console: Console) -> Iterator[Progress]:
    """A spinner on a terminal, and a line for each step in a log. An empty step ends it, and a sentence stays."""
    if not console.is_terminal:
        yield lambda step: console.print(text(step)) if step else None
        return
    spinner = Spinner("dots")
    with Live(spinner, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:

        def show(step: str) -> None:
            if step.endswith("."):
                console.print(text(step))
            elif step:
                spinner.update(text=text(step))
            else:
                live.stop()

        yield show
