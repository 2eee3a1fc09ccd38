"""What a StockProcess does in its child."""

import functools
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
    _last_call: Any

    def __init__(self, threads: int) -> None:
        stock_runtime.set_threads(threads)
        torch.set_num_threads(threads)

    def run_in_order(
        self, path: str, data: str | None, calls: list[tuple[str, list[Any]]], shares_memory: bool
    ) -> list[list[Any]]:
        methods = read_pte(path).methods
        inputs = [as_inputs(methods[name], arguments) for name, arguments in calls]
        if shares_memory:
            # Loading a method resets the state that it shares, so all are loaded first.
            program = stock_runtime.load_program(path, data)
            loaded = {name: program.load_method(name) for name in dict(calls)}
        else:
            module = stock_runtime.load_module(path, data)
            loaded = {name: functools.partial(module.run_method, name) for name in dict(calls)}
        results = []
        for (name, _), each in zip(calls, inputs, strict=True):
            self._last_call = functools.partial(loaded[name], each)
            results.append(list(map(to_numpy, self._last_call())))
        return results

    def unload(self) -> None:
        self._last_call = None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def time_again(self) -> float:
        return seconds_taken(self._last_call)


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
