"""The one measure of how far an output is from the right one."""

import math

import numpy as np

from xnnlower.runtime.dtypes import is_float


def relative_error(result: np.ndarray, wanted: np.ndarray) -> float:
    """For floats, the largest difference over the largest value. For the others, the share of elements that differ."""
    if not is_float(wanted.dtype) and wanted.dtype.kind != "c":
        return np.count_nonzero(result != wanted) / max(wanted.size, 1)
    wide = np.float64 if is_float(wanted.dtype) else np.complex128
    result, wanted = result.astype(wide), wanted.astype(wide)
    finite = np.isfinite(wanted)
    if not np.isfinite(result[finite]).all() or not np.array_equal(result[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(result[finite] - wanted[finite]).max(initial=0.0)
    return float(difference / np.abs(wanted[finite]).max(initial=1e-6))
