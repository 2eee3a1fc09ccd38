"""Runs many random graphs, and shrinks those that fail.

python -m tests.differential.campaign --graphs 5000 --seed 1
"""

import argparse
import collections
import gc
import itertools
import logging
import multiprocessing
import os
import random
import sys
import traceback
import warnings

import hypothesis
import torch

import xnnlower
from tests.differential.graphs import Graph, descriptions
from tests.differential.judging import NotOurs, is_dynamic, judge, run_without_delegates, uses_decomposed_flow
from tests.lowering import export, lower

_ROUND = 250
_BATCHES_PER_WORKER = 40
_SETTINGS = {"database": None, "deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}


def draw(seed, count):
    """Distinct descriptions with at least two valid steps."""
    found = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=4 * count, phases=[hypothesis.Phase.generate], **_SETTINGS)
    @hypothesis.given(descriptions)
    def collect(description):
        # Hypothesis mutates earlier examples. Near repeats would inflate the count.
        found.setdefault(description.steps[:2], description)

    collect()
    candidates = list(found.values())
    random.Random(seed).shuffle(candidates)
    return list(itertools.islice((each for each in candidates if len(Graph(each).steps) >= 2), count))


def batches(drawn):
    def kind(description):
        return is_dynamic(description), uses_decomposed_flow(description)

    for (dynamic, _), group in itertools.groupby(sorted(drawn, key=kind), key=kind):
        alike, size = list(group), 2 if dynamic else 6
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


class Worker:
    """Judges in a child process, so that a native crash is a fault too. It is kept a while for its warm caches."""

    def __init__(self):
        self._child = None

    def verdict(self, batch):
        """("right" | "not ours" | "fault", details)."""
        result, details = self._call(judge, batch)
        if result == "crash":
            # Some of ExecuTorch's own kernels abort, as amax does on an empty tensor.
            result = "not ours" if self._call(run_without_delegates, batch)[0] == "crash" else "fault"
        return result, details

    def _call(self, function, batch):
        if self._child is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._child, self._served = context.Process(target=_serve, args=(theirs,), daemon=True), 0
            self._child.start()
            theirs.close()
        self._pipe.send((function, batch))
        self._served += 1
        try:
            outcome = self._pipe.recv()
        except EOFError:
            self._child.join()
            outcome = "crash", f"crashed with exit code {self._child.exitcode}"
        if outcome[0] in ("fault", "crash") or self._served == _BATCHES_PER_WORKER:
            self._child.kill()
            self._child = None
        return outcome


def _serve(pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    gc.disable()
    while True:
        function, batch = pipe.recv()
        try:
            function(batch)
        except NotOurs as error:
            pipe.send(("not ours", repr(error.__cause__)))
        except Exception:
            pipe.send(("fault", traceback.format_exc(-4)))
        else:
            pipe.send(("right", ""))


verdict = Worker().verdict


def verdicts(batch):
    outcome = verdict(batch)
    if outcome[0] == "right" or len(batch) == 1:
        return [(description, *outcome) for description in batch]
    alone = [each for description in batch for each in verdicts([description])]
    if outcome[0] == "fault" and all(result == "right" for _, result, _ in alone):
        return [(tuple(batch), *outcome)]
    return alone


def shrunk(seed, count, failing):
    """Replays the round, in which only `failing` is tried, and lets hypothesis shrink it."""
    smallest = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=4 * count, phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink], **_SETTINGS
    )
    @hypothesis.given(descriptions)
    def fails(description):
        if description == failing or (smallest and verdict([description])[0] == "fault"):
            smallest.append(description)
            raise AssertionError

    try:
        fails()
    except AssertionError:
        return smallest[-1]
    return failing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    parser.add_argument("--no-shrink", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", xnnlower.InternalErrorWarning)
    torch.set_num_threads(1)
    # Children inherit warm caches. No runtime starts here, since its threads would not survive a fork.
    for flow in ("transform", "to_backend"):
        lower(export(lambda x: torch.nn.functional.max_pool2d(x @ x, 2), [torch.ones(1, 4, 4)]), flow)
    import executorch.runtime  # noqa: F401

    counts = collections.Counter()
    for seed in itertools.count(arguments.seed * 1000):
        count = min(_ROUND, arguments.graphs - counts["right"] - counts["fault"])
        if count <= 0:
            break
        drawn = draw(seed, count)
        gc.freeze()
        for description, result, details in (each for batch in batches(drawn) for each in verdicts(batch)):
            counts[result] += 1
            if result == "fault":
                smallest = description if arguments.no_shrink else shrunk(seed, count, description)
                print(f"FAULT {smallest}\n{details}", flush=True)
        print(f"seed {arguments.seed}: {dict(counts)}", flush=True)
    return counts["fault"] > 0


if __name__ == "__main__":
    sys.exit(main())
