"""Opens a .pte for the tools, and says what one of its methods takes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from xnnlower.runtime import InputError, LibraryError
from xnnlower.runtime.dtypes import numpy_dtype
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.program import Dynamism, Method, Program, Tensor
from xnnlower.support.arrays import Inputs, Slot, fit, read_arrays, with_folders_listed
from xnnlower.support.errors import ToolError

# ExecuTorch drops the names of inputs, so `lower` adds a constant method that returns those of each method.
INPUT_NAMES_METHOD = "xnnlower_input_names"


def input_names_method(method: str) -> str:
    return INPUT_NAMES_METHOD if method == "forward" else f"{INPUT_NAMES_METHOD}.{method}"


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

    @staticmethod
    def of(program: Program, name: str) -> Signature:
        if name not in program.methods:
            names = ", ".join(each for each in program.methods if not each.startswith(INPUT_NAMES_METHOD))
            raise ToolError(f"the file has no method {name}; it has {names or 'none'}")
        method, table = program.methods[name], program.methods.get(input_names_method(name))
        if table is None or len(table.outputs) != len(method.inputs):
            return Signature(method, [""] * len(method.inputs))
        return Signature(method, [str(table.values[index]) for index in table.outputs])

    def arguments(self, inputs: Inputs, notes: list[str]) -> list[Any]:
        """The user's arrays, with the numbers and strings that were fixed at export in their places."""
        values = self.method.input_values
        slots = [
            _slot(name, value) for name, value in zip(self.names, values, strict=True) if isinstance(value, Tensor)
        ]
        arrays = iter(fit(read_arrays(with_folders_listed(inputs, notes)), slots, notes))
        return [next(arrays) if isinstance(value, Tensor) else value for value in values]


def _slot(name: str, tensor: Tensor) -> Slot:
    # The file has upper bounds, and does not say which axes vary.
    is_static = tensor.dynamism is Dynamism.STATIC
    sizes = tuple(range(size if is_static else min(size, 1), size + 1) for size in tensor.sizes)
    return Slot(name, numpy_dtype(tensor.dtype), sizes)
