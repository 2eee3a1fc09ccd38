"""ExecuTorch's runtime in a child process."""

import re
from collections.abc import Sequence
from typing import Any, Self

from xnnlower.stock.bundle import Bundle, Runnable
from xnnlower.support.child import Child, Crash
from xnnlower.support.errors import ToolError, one_line

# A line of the runtime's log, such as "[method.cpp:819] Missing operator". Those about CPUs and threads are routine.
_LOG_LINE = re.compile(r"\[(?!cpuinfo|threadpool)\w+\.(?:cpp|h):\d+\] (.+)")


class RuntimeFailure(ToolError):
    """ExecuTorch's runtime refused a file or its inputs, or crashed on them."""

    @classmethod
    def of(cls, what: str, log: str) -> Self:
        # The runtime's errors are bare numbers, and the first line that it logs says what they mean.
        match = _LOG_LINE.search(log)
        return cls(f"ExecuTorch's runtime {what}" + (f": {match[1].strip()}" if match else ""))


class StockProcess(Child):
    def __init__(self, threads: int = 1) -> None:
        super().__init__("xnnlower.stock.worker:Worker", threads)

    def run(self, file: Runnable, arguments: Sequence[Any], method: str = "forward") -> list[Any]:
        """Load the method afresh, as a phone would, and call it once. Arguments and results are numpy arrays."""
        return self.run_in_order(file, [(method, arguments)])[0]

    def run_in_order(
        self, file: Runnable, calls: Sequence[tuple[str, Sequence[Any]]], shares_memory: bool = False
    ) -> list[list[Any]]:
        """Load the file once, and make each call: a method's name, and its arguments."""
        return self.call("run_in_order", *self.paths_of(file), list(calls), shares_memory)

    def paths_of(self, file: Runnable) -> tuple[str, str | None]:
        # While the last method lives, its file is mapped, and the weight cache offers its weights under their keys.
        self.call("unload")
        return Bundle.of(file).paths(self.log.parent)

    def time_again(self) -> float:
        """Repeat the last call, and return the seconds that it took in the child."""
        return self.call("time_again")

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return super().call(method, *arguments)
        except Exception as error:
            what = f"crashed ({error})" if isinstance(error, Crash) else f"failed ({one_line(error)})"
            raise RuntimeFailure.of(what, self.log.read_text(errors="replace")) from None
