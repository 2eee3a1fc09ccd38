"""The child of a StockProcess: answers pickled requests until its input closes."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any

import torch

from xnnlower.runtime.timing import seconds_taken
from xnnlower.serialization.program import ProgramValue, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.errors import one_line
from xnnlower.support.tensors import to_numpy, to_torch


class Worker:
    def run(self, path: str, name: str, arguments: list[Any], data: str | None) -> list[Any]:
        method = read_pte(path).methods[name]
        expected = [method.values[index] for index in method.inputs]
        self._inputs = [_laid_out(to_torch(given), value) for given, value in zip(arguments, expected, strict=True)]
        # While the last method lives, the weight cache would give its weights to any file that has the same keys.
        self._method: Any = None
        self._method = stock_runtime.load(path, name, data)
        return [to_numpy(output) for output in self._method(*self._inputs)]

    def time_again(self) -> float:
        return seconds_taken(lambda: self._method(*self._inputs))


def _laid_out(given: Any, expected: ProgramValue) -> Any:
    """The runtime reads an input's memory in the order that the file was exported for."""
    if not isinstance(expected, Tensor):
        return given
    return torch.empty_permuted(given.shape, expected.dim_order, dtype=given.dtype).copy_(given)


def serve(threads: int) -> None:
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code that prints must not garble the answers.
    stock_runtime.set_threads(threads)
    torch.set_num_threads(threads)
    worker = Worker()
    while requests.peek(1):
        request, arguments = pickle.load(requests)
        try:
            answer = getattr(worker, request)(*arguments), ""
        except Exception as error:
            answer = None, one_line(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
