"""Cuts calibration data into the samples that a program takes, and says what is wrong with them."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from xnnlower.loading.models import Model
from xnnlower.loading.programs import slots_of, with_arrays
from xnnlower.quantization.measuring.interpreter import Samples
from xnnlower.support.arrays import Slot, fit, in_slot_order, read_arrays
from xnnlower.support.errors import ToolError

_FEWEST_SAMPLES = 8
_HELD_OUT_ONE_IN, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 4, 4, 128
_JUDGED_SAMPLES = 32  # For a report alone.


@dataclasses.dataclass(frozen=True)
class Data:
    calibration: Samples
    held_out: Samples
    judged: Samples  # What a report measures accuracy on.
    origin: str  # Where those are from.
    digest: str  # Empty without calibration data.
    warning: str  # For a scheme that learns from the samples.


def data_for(model: Model, calibration: Any, holds_out: bool, notes: list[str]) -> Data:
    given = model.samples[:_JUDGED_SAMPLES]
    if calibration is None:
        if holds_out:
            raise ToolError(f"give at least {_FEWEST_SAMPLES} real samples with --calibration, to measure accuracy on")
        warning = "Calibrated on one set of inputs alone. Give real data with --calibration before you ship this."
        return Data([model.arguments], [], given, "example" if model.is_example else "given", "", warning)
    try:
        samples = calibration_samples(model.program, calibration, notes)
    except ToolError as error:
        raise error if "calibration" in str(error) else ToolError(f"in the calibration data, {error}") from None
    if holds_out and len(samples) < _FEWEST_SAMPLES:
        samples = _in_smallest_batches(samples, model.program)
    distinct = {_digest([sample]): sample for sample in samples}
    sameness = _sameness(samples, len(distinct))
    if not holds_out:
        few = f"Calibrated on {len(distinct)} different sample(s). Ranges from fewer than {_FEWEST_SAMPLES} may clip."
        warning = (
            f"The calibration data is constant: {sameness}." if sameness else few * (len(distinct) < _FEWEST_SAMPLES)
        )
        judged, origin = (samples[:_JUDGED_SAMPLES], "calibration") if model.is_example else (given, "given")
        return Data(samples, [], judged, origin, _digest(samples), warning)
    if sameness:
        raise ToolError(f"the calibration data is constant: {sameness}")
    if len(distinct) < _FEWEST_SAMPLES:
        raise ToolError(
            f"the calibration data holds {len(distinct)} different sample(s), and at least {_FEWEST_SAMPLES} are "
            "needed, since some are held out to measure accuracy; 32 or more are better"
        )
    # Neighbours are often alike, as frames of one video are, and would make the result look better than it is.
    samples = list(distinct.values())
    count = min(max(len(samples) // _HELD_OUT_ONE_IN, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    return Data(samples[:-count], samples[-count:], samples[-count:], "held-out", _digest(samples), "")


def _arrays(sample: list[Any]) -> list[np.ndarray]:
    return [argument for argument in sample if isinstance(argument, np.ndarray)]


def _digest(samples: Samples) -> str:
    digest = hashlib.sha256()
    for array in (array for sample in samples for array in _arrays(sample)):
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:16]


def _sameness(samples: Samples, distinct: int) -> str:
    """In what way the data is constant, if it is."""
    arrays = [array for sample in samples for array in _arrays(sample) if array.size]
    if distinct == 1 and len(samples) > 1:
        return f"its {len(samples)} samples are all the same"
    if any(array.size > 1 for array in arrays) and all(array.min() == array.max() for array in arrays):
        return "each sample holds one value throughout"
    return ""


def _in_smallest_batches(samples: list[list[Any]], program: ExportedProgram) -> list[list[Any]]:
    """A model with a dynamic batch takes a whole data set as one sample."""
    batches = {slot.sizes[0] if slot.sizes else range(0) for slot in slots_of(program)}
    if len(batches) > 1 or len(sizes := batches.pop()) < 2:
        return samples
    return [
        with_arrays(program, [array[start : start + sizes[0]] for array in _arrays(sample)])
        for sample in samples
        for start in range(0, len(_arrays(sample)[0]) - sizes[0] + 1, sizes[0])
    ]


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
    for number, sample in enumerate(samples, 1):
        for array, slot in zip(sample, slots, strict=True):
            # A mask may hold -inf.
            if np.isnan(array).any() or (array == np.inf).any():
                fault = "NaN" if np.isnan(array).any() else "infinity"
                raise ToolError(f"the calibration data holds {fault}, in input {slot.name} of sample {number}")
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
