"""What a StockProcess does in its child."""

from collections.abc import Callable
from typing import Any

import torch

from xnnlower.runtime.timing import seconds_taken
from xnnlower.serialization.program import ProgramValue, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import LLM_KERNELS
from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.tensors import to_numpy, to_torch


class Worker:
    _method: Any

    def __init__(self, threads: int) -> None:
        stock_runtime.set_threads(threads)
        torch.set_num_threads(threads)

    def run(self, path: str, name: str, arguments: list[Any], data: str | None) -> list[Any]:
        method = read_pte(path).methods[name]
        if any(operator.startswith(LLM_KERNELS) for operator in method.operators):
            stock_runtime.load_llm_kernels()
        expected = method.input_values
        self._inputs = [_laid_out(to_torch(given), value) for given, value in zip(arguments, expected, strict=True)]
        self._method = stock_runtime.load(path, name, data)
        return [to_numpy(output) for output in self._method(*self._inputs)]

    def unload(self) -> None:
        self._method = None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def time_again(self) -> float:
        return seconds_taken(lambda: self._method(*self._inputs))


def _laid_out(given: Any, expected: ProgramValue) -> Any:
    """The runtime reads an input's memory in the order that the file was exported for."""
    if not isinstance(expected, Tensor):
        return given
    return torch.empty_permuted(given.shape, expected.dim_order, dtype=given.dtype).copy_(given)
