"""Finds the cheapest plan that meets a bar. It tries the ladder's plans in eager, and the runtime has the last word."""

import math
from collections.abc import Callable, Mapping

from torch import fx

from xnnlower.backend.reading.calls import operator_of
from xnnlower.quantization.graph.parts import PRECISIONS, Kind, Part
from xnnlower.quantization.measuring.accuracy import Bar, Results, Score, decibels
from xnnlower.quantization.measuring.interpreter import Samples
from xnnlower.quantization.quantizer import Choices, Quantizer
from xnnlower.quantization.searching.ladder import Rung, borders_of, ladder
from xnnlower.quantization.searching.losses import estimate_losses

_PROBED_SAMPLES = 16
_MOST_TRIALS = 10
_CLOSE_ENOUGH = 0.004  # Plans whose costs differ by less are as good as each other.


def options_of(quantizer: Quantizer, tables: str | None) -> dict[Part, list[str]]:
    """The precisions that the search may give each part. `tables` fixes that of the lookup tables."""

    def offered(part: Part) -> list[str]:
        if part.kind is Kind.TABLE and tables and not part.refusal(tables):
            return [tables]
        if part.kind is Kind.JOIN and _has_constant(part):
            return ["float32"]  # It then has no integer kernel.
        # In groups, int4 is larger than in rows, and slower than int8.
        return [x for x in PRECISIONS[part.kind] if x != "int4-groups" and not part.refusal(x)]

    return {part: offered(part) for part in quantizer.parts}


def _has_constant(join: Part) -> bool:
    operands = join.nodes[0].args[:2] if operator_of(join.nodes[0]) in ("add", "mul") else ()
    return any(not isinstance(operand, fx.Node) or operand.op == "get_attr" for operand in operands)


class Search:
    def __init__(
        self, quantizer: Quantizer, options: Mapping[Part, list[str]], prefer: str, bar: Bar, held_out: Samples
    ) -> None:
        self._quantizer, self._bar, self._samples = quantizer, bar, held_out
        rounded = {part: [x for x in each if x != "float32"] for part, each in options.items()}
        layers = [part for part in rounded if part.kind is not Kind.JOIN]
        for number, part in enumerate(layers):
            if number % max(len(layers) // 8, 4) == 0:
                quantizer.progress(f"Rounding weights: layer {number + 1} of {len(layers)}")
            for precision in rounded[part]:
                quantizer.forms.of(part, precision)
        tensors = borders_of([part for part in options if "static" in options[part]])
        probed = held_out[:: math.ceil(len(held_out) / _PROBED_SAMPLES)]
        self.losses = estimate_losses(quantizer, rounded, quantizer.grids([[x] for x in tensors]), probed)
        self._rungs = ladder(quantizer, options, self.losses, prefer)
        self.closest_miss: Score | None = None  # That of the most accurate quantized plan that failed.

    def best(self, expected: Results, on_runtime: Callable[[Choices], Results]) -> tuple[Choices, Score]:
        """The most accurate plan, if none passes."""
        place, stride, last = self._first_that_passes(expected), 1, len(self._rungs) - 1
        while True:
            self._quantizer.progress("Checking the plan on the runtime")
            score = self._judged(place, on_runtime(self._rungs[place].choices), expected)
            if score.passed or place == last:
                return self._rungs[place].choices, score
            place, stride = min(max(place + stride, self._aimed(place, score) or 0), last), 2 * stride

    def _first_that_passes(self, expected: Results) -> int:
        rungs = self._rungs
        failing, passing = -1, len(rungs) - 1
        guess = self._aimed(0, Score(False, decibels(rungs[0].noise), None))
        for trial in range(1, _MOST_TRIALS + 1):
            if passing - failing <= 1 or rungs[passing].cost - rungs[failing + 1].cost < _CLOSE_ENOUGH:
                break
            # Where the estimates mislead, halving still ends.
            is_aimed = guess is not None and trial <= _MOST_TRIALS // 2
            place = min(max(guess or 0, failing + 1), passing - 1) if is_aimed else (failing + passing) // 2
            score = self._judged(place, self._quantizer.results(rungs[place].choices, self._samples), expected)
            self._quantizer.progress(f"Trial {trial}: {_summary(rungs[place])} gives {score}")
            failing, passing = (failing, place) if score.passed else (place, passing)
            guess = self._aimed(place, score)
        return passing

    def _judged(self, place: int, results: Results, expected: Results) -> Score:
        score = self._bar.judge(results, expected)
        if not score.passed and place < len(self._rungs) - 1:
            misses = filter(None, (self.closest_miss, score))
            self.closest_miss = max(misses, key=lambda miss: (miss.metric or 0, miss.sqnr))
        return score

    def _aimed(self, place: int, score: Score) -> int | None:
        """The first rung that would pass, if all estimates are off by as much as this one's."""
        if self._bar.metric or self._bar.sqnr is None or score.sqnr is None or not math.isfinite(score.sqnr):
            return None
        needed = decibels(self._rungs[place].noise) + self._bar.sqnr - score.sqnr
        return next((n for n, rung in enumerate(self._rungs) if decibels(rung.noise) >= needed), None)


def _summary(rung: Rung) -> str:
    precisions = [precision for part, precision in rung.choices.items() if part.kind is not Kind.JOIN]
    return ", ".join(f"{precisions.count(precision)} {precision}" for precision in sorted(set(precisions)))
