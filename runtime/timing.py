"""Timing that is fair on a machine whose speed drifts."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping


def seconds_taken(runner: Callable[[], object]) -> float:
    start = time.perf_counter()
    runner()
    return time.perf_counter() - start


def time_in_turns(
    runners: Mapping[str, Callable[[], object]], *, rounds: int = 10, seconds: float = 0.0, warmup: int = 2
) -> dict[str, float]:
    """Each runner's median time in milliseconds, over at least `rounds` rounds and `seconds` seconds in all.

    A round calls every runner once, so that throttling and other processes weigh on all of them alike.
    """
    timers = {name: functools.partial(seconds_taken, runner) for name, runner in runners.items()}
    return medians_in_turns(timers, rounds=rounds, seconds=seconds, warmup=warmup)


def medians_in_turns(
    timers: Mapping[str, Callable[[], float]], *, rounds: int = 10, seconds: float = 0.0, warmup: int = 2
) -> dict[str, float]:
    """As `time_in_turns`, for runners that time themselves and return seconds, such as those in another process."""
    for timer in timers.values():
        for _ in range(warmup):
            timer()

    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    deadline = time.perf_counter() + seconds
    finished = 0
    while finished < rounds or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(timers[name]())
        order = order[1:] + order[:1]  # Nobody always goes first.
        finished += 1
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}
