"""Times the candidates for one layer on our runtime."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import numpy as np

from xnnlower.backend.context import Context, Placement
from xnnlower.backend.cost.choosing import Measurer, Timings
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.output.encoding import encode
from xnnlower.backend.passes.stages import Job, legalize, tidied
from xnnlower.backend.tuning.cache import Cache
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.timing import time_in_turns

# The largest difference from the direct node, as a share of the largest output.
TOLERANCE = 5e-5
_FEWEST_ROUNDS, _SECONDS = 3, 0.15


def measurer(context: Context, placement: Placement) -> Measurer:
    """Times on this CPU what the cache does not know."""
    threads = context.options.tuned_threads or 1
    cache = Cache(placement.tuning_cache, threads)

    def timings(kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        if (known := cache.get(kind)) is None:
            placement.progress(f"Tuning {kind}")
            cache.put(kind, known := measure(build(), context, threads))
        return known

    return timings


def measure(candidates: Mapping[str, Node], context: Context, threads: int) -> Timings:
    """Median milliseconds of each sound candidate. All read one input node, and "direct" is the reference."""
    source = candidates["direct"].source
    job = Job(context, [source])
    # Activations are mostly positive, which is the harder case for transforms that subtract.
    image = np.random.default_rng(0).normal(0.5, 1, example_shape(source.shape)).astype(np.float32)
    with contextlib.ExitStack() as stack:
        executors = {name: stack.enter_context(_executor(node, job, threads)) for name, node in candidates.items()}
        (expected,) = executors["direct"].run([image])
        sound = {
            name: functools.partial(executor.run, [image])
            for name, executor in executors.items()
            if name == "direct" or relative_error(executor.run([image])[0], expected) <= TOLERANCE
        }
        # Taking turns also keeps each from finding its weights in the cache.
        times = time_in_turns(sound, rounds=_FEWEST_ROUNDS, seconds=_SECONDS, warmup=0)
    return {name: round(milliseconds, 4) for name, milliseconds in times.items()}


def _executor(result: Node, job: Job, threads: int) -> Executor:
    encoded = encode(legalize(tidied([result]), job), 1)
    return Executor(encoded.graph, {key: stored.data for key, stored in encoded.named_data.items()}, threads)
