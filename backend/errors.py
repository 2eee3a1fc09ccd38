"""How the backend says no, and owns up to a fault."""

import warnings


class Unsupported(Exception):
    """The node cannot be lowered. The partitioner turns this into a refusal."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.advice = advice


class NeedsStaticSize(Unsupported):
    """XNNPACK's nodes cannot express this on a dynamic axis. The emitter adds which axes are dynamic."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "Export that axis with a fixed size.")


class InternalErrorWarning(UserWarning):
    """xnnlower failed, and went on without a node or a stage. Turn this warning into an error to get the traceback."""


def warn_of_fault(consequence: str, fault: Exception) -> None:
    message = f"{consequence}: xnnlower failed ({type(fault).__name__}: {fault}). Please report this as a bug."
    try:
        warnings.warn(message, InternalErrorWarning, stacklevel=3)
    except InternalErrorWarning as warning:
        raise warning from fault
