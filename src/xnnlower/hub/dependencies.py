"""What pretrained models need beyond this package's own dependencies."""

import importlib.util

from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.errors import ToolError, failing_as


def require_for_tasks(*modules: str) -> None:
    _require(modules, "this needs", "hub")


def require_for_decoders(*modules: str) -> None:
    _require(modules, "language models need", "llm")


def _require(modules: tuple[str, ...], who_needs: str, extra: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        command = f"pip install '.[{extra}]'"
        raise ToolError(f"{who_needs} {missing[0]}, which xnnlower's extra `{extra}` installs: {command}")


def require_attention_kernels() -> None:
    with failing_as("this build of ExecuTorch lacks its attention and cache operators"):
        stock_runtime.load_llm_kernels()
