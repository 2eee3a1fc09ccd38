"""A program's tensors as numpy arrays."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from xnnlower.runtime.dtypes import numpy_dtype
from xnnlower.runtime.errors import InputError
from xnnlower.runtime.memory import Data, as_bytes, look_up
from xnnlower.serialization.errors import require
from xnnlower.serialization.program import Dynamism, ProgramValue, Tensor
from xnnlower.serialization.shapes import fits_element_limit


def is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None or tensor.external_key is not None


def constant_array(tensor: Tensor, named_data: Mapping[str, Data]) -> np.ndarray:
    """A view of a constant in the file, with its axes in logical order."""
    require(fits_element_limit(tensor.sizes), f"a constant of {list(tensor.sizes)} is too large")
    dtype = numpy_dtype(tensor.dtype)
    size = math.prod(tensor.sizes) * dtype.itemsize
    data = look_up(named_data, tensor.external_key or "", size) if tensor.data is None else tensor.data
    stored = as_bytes(data)[:size].view(dtype).reshape([tensor.sizes[axis] for axis in tensor.dim_order])
    return stored.transpose([tensor.dim_order.index(axis) for axis in range(stored.ndim)])


def checked_input(number: int, tensor: Tensor, given: object) -> np.ndarray:
    """The caller's value for input `number` as an array. Raises InputError unless it fits `tensor`."""
    if not hasattr(given, "dtype"):
        raise InputError(f"input {number} must be an array of {tensor.dtype}, not a Python {type(given).__name__}")
    array = np.asarray(given)
    if array.dtype != numpy_dtype(tensor.dtype):
        raise InputError(f"input {number} must be an array of {tensor.dtype}, not {array.dtype}")
    if array.shape == tensor.sizes:
        return array
    shape, sizes = list(array.shape), list(tensor.sizes)
    if tensor.dynamism is Dynamism.STATIC:
        raise InputError(f"input {number} must have the shape {sizes}, not {shape}")
    if len(shape) != len(sizes):
        raise InputError(f"input {number} must have rank {len(sizes)}, and has the shape {shape}")
    if tensor.dynamism is Dynamism.BOUNDED and any(size > bound for size, bound in zip(shape, sizes, strict=True)):
        raise InputError(f"input {number} may be at most {sizes}, and has the shape {shape}")
    return array


def plausible_inputs(values: Iterable[ProgramValue]) -> list[Any]:
    """Random data for each tensor, at the file's sizes. Any other input can only be what it was at export."""
    random = np.random.default_rng(0)
    return [_plausible(value, random) if isinstance(value, Tensor) else value for value in values]


def _plausible(value: Tensor, random: np.random.Generator) -> np.ndarray:
    require(fits_element_limit(value.sizes), f"an input of {list(value.sizes)} is too large")
    # Small whole numbers suit masks and indices. Positive floats keep roots and logarithms finite.
    if "float" in value.dtype:
        return np.asarray(random.random(value.sizes, np.float32)).astype(numpy_dtype(value.dtype))
    return np.asarray(random.integers(0, 2, value.sizes, np.uint8)).astype(numpy_dtype(value.dtype))
