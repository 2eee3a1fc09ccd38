"""Tensors to arrays and back. numpy has no bfloat16 of its own, so that crosses as its bits."""

from typing import Any

import numpy as np
import torch

from xnnlower.runtime.dtypes import numpy_dtype


def to_numpy(value: Any) -> Any:
    """Numbers, strings and None pass as they are."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
    return value.numpy(force=True)


def to_torch(value: Any) -> Any:
    """A contiguous copy, so that a model that writes to its input leaves the array alone."""
    if not isinstance(value, np.ndarray):
        return value
    copy = value.copy(order="C")
    if copy.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
