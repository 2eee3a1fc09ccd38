"""Opens a .pte for the tools, and says what one of its methods takes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from xnnlower.runtime import InputError, LibraryError
from xnnlower.runtime.dtypes import numpy_dtype
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.program import Dynamism, Method, Program, Tensor
from xnnlower.serialization.pte import read_ptd
from xnnlower.serialization.requirements import absent_weights
from xnnlower.support.arrays import Inputs, Slot, fit, read_arrays, with_folders_listed
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

# ExecuTorch drops the names of inputs, so `lower` adds a constant method that returns those of each method.
INPUT_NAMES_METHOD = "xnnlower_input_names"
# Where state is passed, another returns the names of each method's last results, which are its new state.
STATE_NAMES_METHOD = "xnnlower_state_names"
INITIAL_STATE_METHOD = "initial_state"
# A third marks a method that reads its inputs where they lie. Any other first copies them into memory of its own.
BORROWING_METHOD = "xnnlower_borrows_inputs"

DataFiles = FilePath | Sequence[FilePath] | None  # The .ptd files of a .pte.


def input_names_method(method: str) -> str:
    return INPUT_NAMES_METHOD if method == "forward" else f"{INPUT_NAMES_METHOD}.{method}"


def state_names_method(method: str) -> str:
    return f"{STATE_NAMES_METHOD}.{method}"


def borrowing_method(method: str) -> str:
    return f"{BORROWING_METHOD}.{method}"


def own_methods(program: Program) -> list[str]:
    ours = INPUT_NAMES_METHOD, STATE_NAMES_METHOD, BORROWING_METHOD
    return [name for name in program.methods if not name.startswith(ours)]


def passes_state(program: Program) -> bool:
    return any(name.startswith(STATE_NAMES_METHOD) for name in program.methods)


def listed(data: DataFiles) -> list[FilePath]:
    return [data] if isinstance(data, str | os.PathLike) else list(data or ())


def check_weights(pte: FilePath, program: Program, methods: Iterable[Method], data: Sequence[FilePath]) -> None:
    """ExecuTorch's runtime tells a missing weight by a number, if at all."""
    if absent_weights(program, methods).keys() - {key for path in data for key in read_ptd(path)}:
        if data:
            raise ToolError(f"{pte} needs weights that are not in {', '.join(map(str, data))}; `inspect` lists them")
        raise ToolError(f"weights are missing from {pte}; give the .ptd file that holds them with --data")


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    """Turn the errors of the file reader and of our runtime into ToolError."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"can't read {error.filename}: {error.strerror}") from error
    except (FormatError, InputError, LibraryError) as error:
        raise ToolError(str(error)) from error


@dataclasses.dataclass(frozen=True)
class Signature:
    method: Method
    names: list[str]  # One for each input, empty where it is not known.
    result_names: list[str]  # One for each output. Only state has a name.

    @staticmethod
    def of(program: Program, name: str) -> Signature:
        if name not in program.methods:
            raise ToolError(f"the file has no method {name}; it has {', '.join(own_methods(program)) or 'none'}")
        method = program.methods[name]
        names = _last_names(program, input_names_method(name), len(method.inputs))
        return Signature(method, names, _last_names(program, state_names_method(name), len(method.outputs)))

    def arguments(self, inputs: Inputs, notes: list[str]) -> list[Any]:
        """The user's arrays, with the numbers and strings that were fixed at export in their places."""
        values = self.method.input_values
        slots = [
            _slot(name, value) for name, value in zip(self.names, values, strict=True) if isinstance(value, Tensor)
        ]
        arrays = iter(fit(read_arrays(with_folders_listed(inputs, notes)), slots, notes))
        return [next(arrays) if isinstance(value, Tensor) else value for value in values]


def _last_names(program: Program, table: str, count: int) -> list[str]:
    method = program.methods.get(table)
    names = [str(method.values[index]) for index in method.outputs] if method and len(method.outputs) <= count else []
    return [""] * (count - len(names)) + names


def _slot(name: str, tensor: Tensor) -> Slot:
    # The file has upper bounds, and does not say which axes vary.
    is_static = tensor.dynamism is Dynamism.STATIC
    sizes = tuple(range(size if is_static else min(size, 1), size + 1) for size in tensor.sizes)
    return Slot(name, numpy_dtype(tensor.dtype), sizes)
