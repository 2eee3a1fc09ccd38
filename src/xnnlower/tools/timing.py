"""Timing that is fair on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping


def time_in_turns(
    runners: Mapping[str, Callable[[], object]], *, rounds: int = 10, seconds: float = 0.0, warmup: int = 2
) -> dict[str, float]:
    """Each runner's median time in milliseconds, over at least `rounds` rounds and `seconds` seconds in all.

    A round calls every runner once, so that throttling and other processes weigh on all of them alike.
    """
    for runner in runners.values():
        for _ in range(warmup):
            runner()

    samples: dict[str, list[float]] = {name: [] for name in runners}
    order = list(runners)
    deadline = time.perf_counter() + seconds
    finished = 0
    while finished < rounds or time.perf_counter() < deadline:
        for name in order:
            start = time.perf_counter()
            runners[name]()
            samples[name].append(time.perf_counter() - start)
        order = order[1:] + order[:1]  # Nobody always goes first.
        finished += 1
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}
