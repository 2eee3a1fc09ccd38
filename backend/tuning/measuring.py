"""Ranks a layer's candidates by timing them."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import numpy as np

from xnnlower.backend.context import Context, Placement, Stopwatch
from xnnlower.backend.cpus import Thrift
from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.sizes import example_shape
from xnnlower.backend.output.encoding import encode
from xnnlower.backend.passes.choose.choosing import Timings
from xnnlower.backend.passes.stages import Job, legalize
from xnnlower.backend.tuning import cache
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.timing import time_in_turns
from xnnlower.serialization.graph import Datatype

# The largest difference from the direct node, as a share of the largest output.
_TOLERANCE, _COARSE_TOLERANCE = 5e-5, 3e-2
_FEWEST_ROUNDS, _SECONDS = 3, 0.15


class Tuner:
    """Times what the cache does not know."""

    thrift = Thrift(margin=0.93, cost_per_byte=1 / 2e7, most_growth=1.0)
    is_cached = True

    def __init__(self, context: Context, placement: Placement) -> None:
        self._context, self._placement = context, placement
        self._threads = context.options.tuned_threads or 1
        machine = placement.stopwatch.machine if placement.stopwatch else None
        self._cache = cache.Cache(placement.tuning_cache, self._threads, machine)

    def timings(self, kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        if (known := self._cache.get(kind)) is None:
            self._placement.progress(f"Tuning {kind}")
            known = measure(build(), self._context, self._threads, self._placement.stopwatch)
            self._cache.put(kind, known)
        return known


def measure(candidates: Mapping[str, Node], context: Context, threads: int, stopwatch: Stopwatch | None) -> Timings:
    """Median milliseconds of each sound candidate. All read the same input nodes, and "direct" is the reference."""
    order = in_order([candidates["direct"]])
    sources = sorted((node for node in order if node.op is Virtual.INPUT), key=lambda node: node.params)
    inputs = list(map(_random_input, sources))
    job = Job(context, sources, [Need.NONE])
    delegates = {
        name: encode(legalize([node], job), len(sources), may_inline=True) for name, node in candidates.items()
    }
    tolerance = _TOLERANCE if all(node.type == FLOAT for node in order) else _COARSE_TOLERANCE
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, delegate in delegates.items():
            data = {key: stored.data for key, stored in delegate.named_data.items()}
            runs[name] = functools.partial(stack.enter_context(Executor(delegate.graph, data, threads)).run, inputs)
        results = {name: run()[0].astype(np.float32) for name, run in runs.items()}
        sound = [
            name for name in runs if name == "direct" or relative_error(results[name], results["direct"]) <= tolerance
        ]
        if stopwatch:
            times = stopwatch.times({name: delegates[name] for name in sound}, inputs, threads)
        else:
            # Taking turns also keeps each from finding its weights in the cache.
            times = time_in_turns(
                {name: runs[name] for name in sound}, rounds=_FEWEST_ROUNDS, seconds=_SECONDS, warmup=0
            )
    return {name: round(milliseconds, 4) for name, milliseconds in times.items()}


def _random_input(source: Node) -> np.ndarray:
    random, shape = np.random.default_rng(source.params), example_shape(source.shape)
    if source.type.quantization:
        return random.integers(0, 256, shape).astype(np.int8 if source.type.datatype is Datatype.QINT8 else np.uint8)
    # Activations are mostly positive, which is the harder case for transforms that subtract.
    return random.normal(0.5, 1, shape).astype(np.float16 if source.type == HALF else np.float32)
