"""Lets clean-ups run when the process is told to end. By default Python dies on the spot."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class Terminated(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _raise(number: int, frame: object) -> None:
    if not isinstance(sys.exception(), Terminated):  # A second signal must not cut the clean-up short.
        raise Terminated(number)


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """In the block, a signal that would kill the process raises Terminated. If that gets out, the signal kills it.

    A signal that the caller handles or ignores is left alone. Only the main thread can handle any.
    """
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _SIGNALS if is_main and signal.getsignal(number) is signal.SIG_DFL]
    try:
        with contextlib.ExitStack() as stack:
            for number in fatal:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, _raise)
            yield
    except Terminated as terminated:
        if terminated.number in fatal:
            signal.raise_signal(terminated.number)
        raise
