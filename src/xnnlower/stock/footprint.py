"""How much memory ExecuTorch's runtime takes to load a file."""

import sys

from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.runner import Runner, linked_with
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

LOADERS = ("heap", "mmap")


def load_peaks(pte: FilePath | bytes) -> dict[str, int]:
    """By loader, the most that resident memory grows while `forward` loads. Python's bindings have no heap loader."""
    if sys.platform != "linux" or (library := stock_runtime.core_library()) is None:
        raise ToolError("that needs Linux")
    runner = Runner([linked_with(library.parents[1], "c++")])
    return {loader: runner.calls(pte, [], loader=loader).load_peak for loader in LOADERS}
