"""Gets a file's answers from ExecuTorch's Module, in a StockProcess."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xnnlower.hub.tasks.answering import THRESHOLD, App, Call
from xnnlower.hub.tasks.forms import Form
from xnnlower.hub.tasks.inputs import Given
from xnnlower.judging.answers import Answer
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess

_INPUTS_FOR_A_LOAD = 32  # A large folder of photographs would not fit in memory at once.


def ask(
    process: StockProcess,
    bundle: Bundle,
    form: Form,
    tokenizer: Any,
    inputs: Iterable[Given],
    notes: list[str],
    threshold: float = THRESHOLD,
) -> Iterator[Answer]:
    paths, remaining = process.paths_of(bundle), iter(inputs)
    while batch := list(itertools.islice(remaining, _INPUTS_FOR_A_LOAD)):
        answers, said = process.call("apply", _answers, paths, form, tokenizer, threshold, batch)
        notes += said
        yield from answers


def loaded(path: str, data: str | None = None) -> Call:
    """In this process."""
    import torch

    from xnnlower.stock import runtime as stock_runtime

    module = stock_runtime.load_module(path, data)

    def call(method: str, *arrays: np.ndarray) -> list[np.ndarray]:
        tensors = [torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays]
        return [result.numpy() for result in module.run_method(method, tensors)]

    return call


def _answers(
    paths: tuple[str, str | None], form: Form, tokenizer: Any, threshold: float, inputs: list[Given]
) -> tuple[list[Answer], list[str]]:
    app = App(form, loaded(*paths), tokenizer, threshold)
    return [app.answer(given) for given in inputs], app.notes
