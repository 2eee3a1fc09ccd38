"""The error for bytes and graphs that cannot be trusted."""


class FormatError(ValueError):
    """A file, blob or graph is damaged, inconsistent, or outside what XNNPACK accepts."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise FormatError(problem)
