"""What pretrained models need beyond this package's own dependencies."""

import importlib.util

from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.errors import ToolError, failing_as


def require_for_tasks(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ToolError(f"this needs {missing[0]}, which xnnlower's extra `hub` installs: pip install '.[hub]'")


def require_for_decoders(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ToolError(
            f"language models need {missing[0]}, which xnnlower's extra `llm` installs: pip install '.[llm]'"
        )


def require_attention_kernels() -> None:
    with failing_as("this build of ExecuTorch lacks its attention and cache operators"):
        stock_runtime.load_llm_kernels()
