"""How close a quantized model's outputs are to the float model's, over several samples."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xnnlower.runtime.dtypes import is_float
from xnnlower.support.errors import ToolError, failing_as

Results = Sequence[Sequence[Any]]  # For each sample, its outputs.
# From the quantized model's results and the float model's to a score. Higher is better.
Metric = Callable[[Results, Results], float]

# The held-out samples are few and often related, so a plan must clear the bar by this many standard errors.
_STANDARD_ERRORS = 3
_WORST_SAMPLE = 2  # No sample may have more than this many times the noise that the bar allows.


@dataclasses.dataclass(frozen=True)
class OutputAccuracy:
    method: str
    output: int
    sqnr: float  # In dB, over all samples. For integers, the noise is the share of elements that differ.
    worst_sqnr: float  # That of one sample.
    cosine: float | None  # The mean over the samples. None for integers.
    worst_cosine: float | None
    top1: float | None  # The share of rows whose largest element is the same, if the output holds class scores.


def decibels(noise_over_signal: float) -> float:
    return -10 * math.log10(noise_over_signal) if noise_over_signal else math.inf


def output_accuracy(method: str, output: int, results: Results, expected: Results, has_classes: bool) -> OutputAccuracy:
    pairs = _pairs(output, results, expected)
    noises, signals = _powers(pairs)
    sqnrs = [decibels(_ratio(*each)) for each in ((noises.sum(), signals.sum()), *zip(noises, signals, strict=True))]
    if not is_float(pairs[0][1].dtype):
        return OutputAccuracy(method, output, sqnrs[0], min(sqnrs), None, None, None)
    cosines = [_cosine(*_finite(*pair)) for pair in pairs]
    top1 = None
    if has_classes and pairs[0][1].ndim in (2, 3) and pairs[0][1].shape[-1] > 1:
        top1 = float(np.concatenate([(a.argmax(-1) == b.argmax(-1)).ravel() for a, b in pairs]).mean())
    return OutputAccuracy(method, output, sqnrs[0], min(sqnrs), float(np.mean(cosines)), min(cosines), top1)


@dataclasses.dataclass(frozen=True)
class Bar:
    """The least signal-to-noise ratio of each output, the least score of a metric, or both."""

    sqnr: float | None
    metric: Metric | None = None
    least_score: float = 0.0

    def judge(self, results: Results, expected: Results) -> Score:
        sqnr = min((_assured_sqnr(_pairs(n, results, expected)) for n in range(len(expected[0]))), default=math.inf)
        score = None
        if self.metric:
            with failing_as("the metric failed"):
                score = float(self.metric(results, expected))
            if math.isnan(score):
                raise ToolError("the metric gave NaN")
        passed = (self.sqnr is None or sqnr >= self.sqnr) and (score is None or score >= self.least_score)
        return Score(passed, sqnr, score)

    def __str__(self) -> str:
        return str(Score(True, self.sqnr, self.least_score if self.metric else None))


@dataclasses.dataclass(frozen=True)
class Score:
    passed: bool
    sqnr: float | None
    metric: float | None

    def __str__(self) -> str:
        parts = [] if self.sqnr is None else [f"{self.sqnr:.1f} dB"]
        return " and ".join(parts if self.metric is None else [*parts, f"a metric of {self.metric:.4g}"])


def _pairs(output: int, results: Results, expected: Results) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(np.asarray(a[output]), np.asarray(b[output])) for a, b in zip(results, expected, strict=True)]


def _finite(result: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The elements that are finite in the float model."""
    wide, finite = np.complex128 if wanted.dtype.kind == "c" else np.float64, np.isfinite(wanted)
    return result[finite].astype(wide), wanted[finite].astype(wide)


def _powers(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Each sample's noise, and each sample's signal."""

    def of(result: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
        if result.shape != wanted.shape:  # Such as a detector's, whose count of boxes has changed.
            return math.inf, 1.0
        if not is_float(wanted.dtype) and wanted.dtype.kind != "c":
            return int(np.count_nonzero(result != wanted)), wanted.size
        result, wanted = _finite(result, wanted)
        noise = float(np.linalg.norm(result - wanted)) ** 2
        return math.inf if math.isnan(noise) else noise, float(np.linalg.norm(wanted)) ** 2

    return np.array([of(*pair) for pair in pairs], float).T


def _ratio(noise: float, signal: float) -> float:
    return noise / signal if signal else math.inf if noise else 0.0


def _assured_sqnr(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    noises, signals = _powers(pairs)
    ratio = _ratio(noises.sum(), signals.sum())
    if 0 < ratio < math.inf and len(pairs) > 1:
        ratio += _STANDARD_ERRORS * np.std(noises - ratio * signals, ddof=1) * math.sqrt(len(pairs)) / signals.sum()
        # A sample whose outputs happen to be near zero counts as one of the usual size.
        ratio = max(ratio, (noises / np.maximum(signals, signals.mean())).max() / _WORST_SAMPLE)
    return decibels(ratio)


def _cosine(result: np.ndarray, wanted: np.ndarray) -> float:
    norms = float(np.linalg.norm(result) * np.linalg.norm(wanted))
    return float(result @ wanted) / norms if 0 < norms < math.inf else float(np.array_equal(result, wanted))
