"""What a StockProcess does in its child."""

from collections.abc import Callable
from typing import Any

import torch

from xnnlower.runtime.timing import seconds_taken
from xnnlower.serialization.program import Method, ProgramValue, Tensor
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
        self._inputs = as_inputs(read_pte(path).methods[name], arguments)
        self._method = stock_runtime.load(path, name, data)
        return [to_numpy(output) for output in self._method(*self._inputs)]

    def run_in_order(self, path: str, calls: list[tuple[str, list[Any]]]) -> list[list[Any]]:
        methods = read_pte(path).methods
        inputs = [as_inputs(methods[name], arguments) for name, arguments in calls]
        # Loading a method resets the state that it shares, so all are loaded first.
        program = stock_runtime.load_program(path)
        loaded = {name: stock_runtime.LoadedMethod(program, name) for name in dict(calls)}
        return [list(map(to_numpy, loaded[name](*each))) for (name, _), each in zip(calls, inputs, strict=True)]

    def unload(self) -> None:
        self._method = None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def time_again(self) -> float:
        return seconds_taken(lambda: self._method(*self._inputs))


def as_inputs(method: Method, arguments: list[Any]) -> list[Any]:
    """Also loads the kernels that the method needs beyond the usual ones."""
    if any(operator.startswith(LLM_KERNELS) for operator in method.operators):
        stock_runtime.load_llm_kernels()
    return [_laid_out(to_torch(given), value) for given, value in zip(arguments, method.input_values, strict=True)]


def _laid_out(given: Any, expected: ProgramValue) -> Any:
    """The runtime reads an input's memory in the order that the file was exported for."""
    if not isinstance(expected, Tensor):
        return given
    return torch.empty_permuted(given.shape, expected.dim_order, dtype=given.dtype).copy_(given)
