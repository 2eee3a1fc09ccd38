"""Loads one method of a fully delegated .pte as a Python callable."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from xnnlower.runtime.delegate_step import DelegateStep
from xnnlower.runtime.errors import InputError, NotDelegatedError
from xnnlower.runtime.memory import Data
from xnnlower.runtime.tensors import checked_input, constant_array, is_constant
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.program import (
    XNNPACK_BACKEND,
    ControlFlow,
    Dynamism,
    KernelCall,
    Method,
    OperatorList,
    ProgramValue,
    Tensor,
)
from xnnlower.serialization.pte import PathOrBytes, read_ptd, read_pte

DataFiles = PathOrBytes | Iterable[PathOrBytes]


def load(source: PathOrBytes, threads: int | None = None, method: str = "forward", data: DataFiles = ()) -> Model:
    """Load a method of a .pte, given as a path or as bytes.

    `threads` defaults to one for each CPU. `data` gives the .ptd files, if weights were saved apart from the program.
    """
    return Model(*read_method(source, method, data), threads)


def read_method(source: PathOrBytes, name: str, data: DataFiles) -> tuple[Method, dict[str, Data]]:
    """A method, and all the named data that it may refer to."""
    program = read_pte(source)
    available = ", ".join(map(repr, program.methods)) or "none"
    require(name in program.methods, f"the program has no method {name!r}; it has {available}")
    files = [data] if isinstance(data, str | os.PathLike | bytes | bytearray | memoryview) else data
    named_data: dict[str, Data] = dict(program.named_data)
    for file in files:
        named_data |= read_ptd(file)
    return program.methods[name], named_data


class Model(contextlib.AbstractContextManager):
    """Call it with one array for each input, and get a list of new arrays. Threads may share it, and take turns.

    `inputs` and `outputs` describe each tensor. Where the method has a number, string or None instead, they hold that.
    The model keeps no reference to the file or bytes that it came from.
    """

    def __init__(
        self, method: Method, named_data: Mapping[str, Data], threads: int | None = None, profile: bool = False
    ) -> None:
        _check_fully_delegated(method)
        self.inputs = tuple(map(_described, method.input_values))
        self.outputs = tuple(_described(method.values[index]) for index in method.outputs)
        self._input_indices, self._output_indices = method.inputs, method.outputs
        self._is_static = all(value.dynamism is Dynamism.STATIC for value in self.inputs if isinstance(value, Tensor))
        self._constant_outputs = {
            index: constant_array(tensor, named_data).copy()
            for index in set(method.outputs)
            if isinstance(tensor := method.values[index], Tensor) and is_constant(tensor)
        }
        self._is_closed = False
        self._pool = ThreadPool(threads)
        self.steps = [DelegateStep(call, method, named_data, self._pool, profile) for call in method.delegate_calls]
        self._check_data_flow(method)

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._is_closed:
            raise ValueError("the model is closed")
        arrays = self._checked_inputs(inputs)
        not_ours = {*arrays, *self._constant_outputs}
        arrays |= self._constant_outputs
        try:
            for step in self.steps:
                step.run(arrays)
        except InputError as error:
            if self._is_static:
                raise FormatError(f"the file is damaged, since it does not run at its own sizes: {error}") from None
            raise
        results: list[Any] = []
        for index, output in zip(self._output_indices, self.outputs, strict=True):
            if isinstance(output, Tensor):
                # No result shares memory with an input, a constant or another result.
                results.append(arrays[index].copy() if index in not_ours else arrays[index])
                not_ours.add(index)
            else:
                results.append(output)
        return results

    def close(self) -> None:
        """Free the weights, the working memory and the threads now, without waiting for garbage collection."""
        self._is_closed = True
        for step in self.steps:
            step.executor.close()
        self._pool.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked_inputs(self, inputs: tuple[Any, ...]) -> dict[int, np.ndarray]:
        if len(inputs) != len(self.inputs):
            hint = "; pass them as separate arguments" if any(isinstance(item, list | tuple) for item in inputs) else ""
            raise InputError(f"the model takes {len(self.inputs)} inputs, and got {len(inputs)}{hint}")
        arrays = {}
        for number, (index, expected, given) in enumerate(zip(self._input_indices, self.inputs, inputs, strict=True)):
            if isinstance(expected, Tensor):
                arrays[index] = checked_input(number, expected, given)
            elif not _is_same_scalar(given, expected):
                raise InputError(f"input {number} was fixed to {expected!r} at export, and can't be {given!r}")
        return arrays

    def _check_data_flow(self, method: Method) -> None:
        ready = {*method.inputs, *self._constant_outputs}
        for step in self.steps:
            if not ready.issuperset(step.reads):
                raise NotDelegatedError(f"a delegate of {method.name!r} reads state that persists between calls")
            ready.update(step.writes)
        for number, (index, output) in enumerate(zip(method.outputs, self.outputs, strict=True)):
            require(not isinstance(output, OperatorList), f"output {number} is a list")
            require(index in ready or not isinstance(output, Tensor), f"nothing computes output {number}")


def _described(value: ProgramValue) -> ProgramValue:
    """The value without a view of the file, which would keep all of the file in memory."""
    return Tensor(value.dtype, value.sizes, value.dim_order, value.dynamism) if isinstance(value, Tensor) else value


def _is_same_scalar(given: object, expected: ProgramValue) -> bool:
    if isinstance(expected, float) and math.isnan(expected):
        return isinstance(given, float) and math.isnan(given)
    return np.ndim(given) == 0 and bool(given == expected)  # type: ignore[arg-type]


def _only_measures(call: KernelCall, method: Method) -> bool:
    """Sizes that pass between delegates, which never read them."""
    is_arithmetic = call.operator.startswith(("aten::sym_", "executorch_prim::")) and bool(call.arguments)
    return (
        is_arithmetic
        and isinstance(method.values[call.arguments[-1]], int)
        and call.arguments[-1] not in method.outputs
    )


def _check_fully_delegated(method: Method) -> None:
    operators = Counter(
        call.operator
        for call in method.instructions
        if isinstance(call, KernelCall) and not _only_measures(call, method)
    )
    needs = [name if count == 1 else f"{name} ({count} calls)" for name, count in operators.items()]
    backends = dict.fromkeys(call.delegate.backend for call in method.delegate_calls)
    needs += [f"a delegate of {backend}" for backend in backends if backend != XNNPACK_BACKEND]
    if any(isinstance(call, ControlFlow) for call in method.instructions):
        needs.append("control flow")
    if needs:
        raise NotDelegatedError(
            f"{method.name!r} has work outside the XNNPACK delegate: {', '.join(needs)}. "
            "Run it with ExecuTorch's own runtime"
        )
