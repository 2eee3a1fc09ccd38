"""ExecuTorch's runtime in a child process, which keeps its crashes, logs and global settings from the caller."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

# A line of the runtime's log, such as "[method.cpp:819] Missing operator". Those about CPUs and threads are routine.
_LOG_LINE = re.compile(r"\[(?!cpuinfo|threadpool)\w+\.(?:cpp|h):\d+\] (.+)")


class RuntimeFailure(ToolError):
    """ExecuTorch's runtime refused a file or its inputs, or crashed on them."""


class StockProcess:
    """The child starts at once, so that it imports torch while the caller exports. After a crash, a new one starts."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._folder = tempfile.TemporaryDirectory(prefix="xnnlower-")
        self._log = Path(self._folder.name, "log")
        self._child = self._start()

    def run(
        self, pte: FilePath | bytes, arguments: Sequence[Any], method: str = "forward", data: FilePath | None = None
    ) -> list[Any]:
        """Load the method afresh, as a phone would, and call it once. Arguments and results are numpy arrays."""
        if isinstance(pte, bytes):
            path = Path(self._folder.name, "model.pte")
            path.unlink(missing_ok=True)  # The child may still have the last one mapped.
            path.write_bytes(pte)
            pte = path
        return self._ask("run", os.path.abspath(pte), method, list(arguments), data and os.path.abspath(data))

    def time_again(self) -> float:
        """Repeat the last call, and return the seconds that it took in the child."""
        return self._ask("time_again")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self) -> subprocess.Popen[bytes]:
        # -P keeps the user's working directory from shadowing a package.
        command = [sys.executable, "-P", "-m", "xnnlower.stock.worker", str(self._threads)]
        with self._log.open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)

    def _stop(self) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._child:
            pass  # Leaving the block closes the pipes and waits.

    def _ask(self, request: str, *arguments: Any) -> Any:
        if self._child.returncode is not None:
            self._stop()
            self._child = self._start()
        assert self._child.stdin and self._child.stdout
        self._log.write_bytes(b"")
        try:
            pickle.dump((request, arguments), self._child.stdin)
            self._child.stdin.flush()
            result, error = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RuntimeFailure(f"ExecuTorch's runtime crashed ({self._ending()}){self._logged_cause()}") from None
        if error:
            raise RuntimeFailure(f"ExecuTorch's runtime failed ({error}){self._logged_cause()}")
        return result

    def _ending(self) -> str:
        status = self._child.wait()
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def _logged_cause(self) -> str:
        """The runtime's errors are bare numbers, and the first line that it logs says what they mean."""
        match = _LOG_LINE.search(self._log.read_text(errors="replace"))
        return f": {match[1].strip()}" if match else ""
