"""Times the candidates for one layer on our runtime."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Mapping

import numpy as np

from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.output.encoding import encode
from xnnlower.backend.passes.stages import finish, tidy
from xnnlower.backend.tuning.cache import Timings
from xnnlower.runtime.executor import Executor

# The largest difference from the direct node, as a share of the largest output.
TOLERANCE = 5e-5
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 15, 0.3


def measure(candidates: Mapping[str, Node], source: Node, threads: int) -> Timings:
    """Median milliseconds of each sound candidate. All read the input node `source`, and "direct" is the reference."""
    # Activations are mostly positive, which is the harder case for transforms that subtract.
    image = np.random.default_rng(0).normal(0.5, 1, example_shape(source.shape)).astype(np.float32)
    with contextlib.ExitStack() as stack:
        executors = {name: stack.enter_context(_executor(node, source, threads)) for name, node in candidates.items()}
        (expected,) = executors["direct"].run([image])
        allowed = TOLERANCE * np.abs(expected).max()
        sound = {
            name: executor
            for name, executor in executors.items()
            if name == "direct" or np.abs(executor.run([image])[0] - expected).max() <= allowed
        }
        samples: dict[str, list[float]] = {name: [] for name in sound}
        deadline = time.perf_counter() + _SECONDS
        # Taking turns spreads the machine's noise evenly, and keeps each from finding its weights in the cache.
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for name, executor in sound.items():
                start = time.perf_counter()
                executor.run([image])
                samples[name].append(1e3 * (time.perf_counter() - start))
    return {name: round(statistics.median(times), 4) for name, times in samples.items()}


def _executor(result: Node, source: Node, threads: int) -> Executor:
    encoded = encode(finish(tidy([result]), [source]), 1)
    return Executor(encoded.graph, {key: stored.data for key, stored in encoded.named_data.items()}, threads)
