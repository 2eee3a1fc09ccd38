"""Cuts calibration data into the samples that a program takes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from xnnlower.loading.programs import slots_of, with_arrays
from xnnlower.support.arrays import Slot, fit, in_slot_order, read_arrays
from xnnlower.support.errors import ToolError


def calibration_samples(program: ExportedProgram, calibration: Any, notes: list[str]) -> list[list[Any]]:
    """`calibration` is one set of inputs or an iterable of them. Each may hold many samples along its first axis."""
    is_one_set = isinstance(calibration, str | os.PathLike | Mapping) or hasattr(calibration, "shape")
    slots = slots_of(program)
    samples = []
    for inputs in [calibration] if is_one_set else calibration:
        arrays = read_arrays(inputs)
        # For a model with one input, every array of a .npz is more data.
        for group in [[array] for array in arrays] if len(slots) == 1 else [arrays]:
            pieces = [_pieces(*pair) for pair in zip(in_slot_order(group, slots, notes), slots, strict=True)]
            if len({len(of_one_input) for of_one_input in pieces}) > 1:
                raise ToolError("the calibration arrays hold different numbers of samples")
            samples += [fit(read_arrays(sample), slots, notes) for sample in zip(*pieces, strict=True)]
    if not samples:
        raise ToolError("the calibration data is empty")
    if any(np.isnan(array).any() for sample in samples for array in sample):
        raise ToolError("the calibration data holds NaN")
    return [with_arrays(program, sample) for sample in samples]


def _pieces(array: np.ndarray, slot: Slot) -> list[np.ndarray]:
    if slot.takes(array.shape) or array.ndim == 0:
        return [array]
    if slot.takes(array.shape[1:]):
        return list(array)
    batch = slot.sizes[0][-1] if slot.sizes else 0
    if len(array) > batch and slot.takes((batch, *array.shape[1:])):
        # The last batch is filled up from the start.
        return [array.take(range(start, start + batch), 0, mode="wrap") for start in range(0, len(array), batch)]
    return [array]
