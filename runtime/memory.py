"""The bytes of weights, and memory that XNNPACK may read: aligned, with room for its kernels to read past the end."""

import math
from collections.abc import Mapping

import numpy as np

from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.graph import Shape

Data = bytes | bytearray | memoryview | np.ndarray

# XNNPACK asks for 16 spare bytes on x86 and Arm, and for 128 on Hexagon.
_OVER_READ = 128
_CACHE_LINE = 64
_CONSTANT_ALIGNMENT = 16


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def as_bytes(data: Data) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def look_up(named_data: Mapping[str, Data], key: str, size: int) -> Data:
    if key not in named_data:
        raise FormatError(f"the weights {key!r} are missing; if they were saved to a .ptd file, pass it as `data`")
    data = named_data[key]
    found = len(as_bytes(data))
    require(found >= size, f"the weights {key!r} have {found} bytes, and should have {size}")
    return data


class Buffer:
    """Storage that grows to the largest array asked of it, and is then reused."""

    def __init__(self) -> None:
        self._storage = np.empty(0, np.uint8)

    def array(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if len(self._storage) < _CACHE_LINE + size + _OVER_READ:
            self._storage = np.zeros(_CACHE_LINE + size + _OVER_READ, np.uint8)
        return np.ndarray(shape, dtype, self._storage, offset=-address(self._storage) % _CACHE_LINE)


def padded_copy(array: np.ndarray) -> np.ndarray:
    copy = Buffer().array(array.shape, array.dtype)
    copy[...] = array
    return copy


def borrow_or_copy(data: Data) -> np.ndarray:
    """Bytes for XNNPACK to pack. A view into a file is used where it lies, if enough of the file follows it."""
    array = as_bytes(data)
    if isinstance(data, memoryview) and address(array) % _CONSTANT_ALIGNMENT == 0:
        whole = np.frombuffer(memoryview(data.obj), np.uint8)
        if address(array) + len(array) + _OVER_READ <= address(whole) + len(whole):
            return array
    return padded_copy(array)
