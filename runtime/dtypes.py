"""The numpy dtypes of a graph's arguments and of a program's tensors."""

import functools

import numpy as np

from xnnlower.serialization.errors import require
from xnnlower.serialization.graph import Datatype

_ARGUMENT_NAMES = {
    Datatype.FP32: "float32",
    Datatype.FP16: "float16",
    Datatype.BF16: "bfloat16",
    Datatype.INT32: "int32",
    Datatype.QINT8: "int8",
    Datatype.QUINT8: "uint8",
}


def argument_dtype(datatype: Datatype) -> np.dtype:
    require(datatype in _ARGUMENT_NAMES, f"a delegate's argument can't be {datatype.name}")
    return numpy_dtype(_ARGUMENT_NAMES[datatype])


@functools.cache
def numpy_dtype(torch_name: str) -> np.dtype:
    if torch_name == "bfloat16":
        # This import takes longer than all the others together, and few models need it.
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    name = torch_name.removeprefix("q")  # A quantized tensor is its integers.
    require(hasattr(np, name), f"the runtime has no array type for {torch_name}")
    return np.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
