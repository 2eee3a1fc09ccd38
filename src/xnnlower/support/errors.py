"""Failures that the user can act on, each told in one line."""

import contextlib
from collections.abc import Iterator

from xnnlower.support.report import Report


class ToolError(ValueError):
    """A model, file or input can't be used. The message is one line that names the cause."""


class CheckFailed(ToolError):
    """The lowered model would not load, or differs from eager, so it was not written. `report` has the details."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def one_line(error: BaseException) -> str:
    """The kind and first line of the error. ExecuTorch's passes wrap theirs, so this is the innermost cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn whatever the user's code, torch or ExecuTorch raises into a ToolError that starts with `what`."""
    try:
        yield
    except ToolError:
        raise
    except Exception as error:
        raise ToolError(f"{what}: {one_line(error)}") from error
