"""Judges many random graphs with random options, and shrinks those that fail.

python -m tests.differential.campaign --graphs 5000 --seed 1000
python -m tests.differential.campaign --replay "Batch(...)"

Each seed gives eight graphs, and the seeds count up, so a run that was stopped goes on from the seed that it printed.
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import os
import random
import sys
import traceback
import warnings

import torch

import xnnlower
from tests import shortcuts
from tests.differential.drawing import BATCH, Batch, batch_of
from tests.differential.graphs import Description, Input, Options
from tests.differential.judging import NotOurs, judge, run_without_delegates
from tests.lowering import export, lower

_CALLS_PER_WORKER = 60
_LONGEST_CALL = 600  # Seconds.


class Worker:
    """Judges in a child process, so that a native crash is a fault too. It is kept a while for its warm caches."""

    def __init__(self):
        self._child = None

    def verdict(self, batch):
        """("right" | "not ours" | "fault", details)."""
        result, details = self._call(judge, batch)
        if result == "crash":
            # Some of ExecuTorch's own kernels abort, as amax does on an empty tensor.
            crashes_anyway = len(batch.descriptions) == 1 and self._call(run_without_delegates, batch)[0] == "crash"
            result = "not ours" if crashes_anyway else "fault"
        return result, details

    def stop(self):
        if self._child:
            self._child.kill()
            self._child.join()
            self._child = None

    def _call(self, function, batch):
        if self._child is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._child, self._served = context.Process(target=_serve, args=(theirs,), daemon=True), 0
            gc.freeze()
            self._child.start()
            theirs.close()
        self._pipe.send((function, batch))
        self._served += 1
        try:
            outcome = self._pipe.recv() if self._pipe.poll(_LONGEST_CALL) else ("crash", "did not finish")
        except EOFError:
            self._child.join()
            outcome = "crash", f"crashed with exit code {self._child.exitcode}"
        if outcome[0] == "crash" or self._served == _CALLS_PER_WORKER:
            self.stop()
        return outcome


def _serve(pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    gc.disable()
    while True:
        function, batch = pipe.recv()
        try:
            function(batch)
        except NotOurs as error:
            pipe.send(("not ours", repr(error.__cause__ or error)[:200]))
        except Exception:
            pipe.send(("fault", traceback.format_exc(-4)))
        else:
            pipe.send(("right", ""))
        gc.collect(0)


def verdicts(batch, verdict):
    """(batch, result, details) for parts that together are the batch. It is halved wherever it is not right."""
    result, details = verdict(batch)
    if result == "right" or (count := len(batch.descriptions)) == 1:
        return [(batch, result, details)]
    halves = batch.of(*batch.descriptions[: count // 2]), batch.of(*batch.descriptions[count // 2 :])
    parts = [each for half in halves for each in verdicts(half, verdict)]
    fails_only_together = result == "fault" and all(each[1] == "right" for each in parts)
    return [(batch, result, details)] if fails_only_together else parts


def by_kind(batch):
    """Dynamic graphs go in pairs: a size that one graph's guards forbid is lost to all in its program."""
    static = [description for description in batch.descriptions if not description.is_dynamic]
    dynamic = [description for description in batch.descriptions if description.is_dynamic]
    groups = [static, *(dynamic[start : start + 2] for start in range(0, len(dynamic), 2))]
    return [batch.of(*group) for group in groups if group]


def shrunk(batch, fails):
    """A batch that still fails, and from which nothing more can be taken."""
    while smaller := next(filter(fails, _simpler_batches(batch)), None):
        batch = smaller
    return batch


def _simpler_batches(batch):
    if len(batch.descriptions) > 1:
        yield from (batch.of(*rest) for rest in _without_one(batch.descriptions))
        return
    (description,) = batch.descriptions
    for field in ("steps", "inputs"):
        rests = filter(None, _without_one(getattr(description, field)))
        yield from (batch.of(dataclasses.replace(description, **{field: rest})) for rest in rests)
    yield from map(batch.of, _with_one_default(description))
    yield from (Batch(options, batch.descriptions) for options in _with_one_default(batch.options))
    for spec in _with_one_default(description.inputs[-1]):
        yield batch.of(dataclasses.replace(description, inputs=(*description.inputs[:-1], spec)))


def _without_one(items):
    return (items[:i] + items[i + 1 :] for i in reversed(range(len(items))))


def _with_one_default(record):
    for field in dataclasses.fields(record):
        if field.default not in (dataclasses.MISSING, getattr(record, field.name)):
            yield dataclasses.replace(record, **{field.name: field.default})


def spelled(value):
    """As `repr`, but without the fields that have their defaults."""
    if isinstance(value, tuple):
        return f"({', '.join(map(spelled, value))}{',' * (len(value) == 1)})"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    arguments = (f"{field.name}={spelled(each)}" for field, each in given if each != field.default)
    return f"{type(value).__name__}({', '.join(arguments)})"


def parsed(text):
    return eval(text, {kind.__name__: kind for kind in (Batch, Options, Description, Input)})


def run(seeds, shrinks):
    """Returns the number of faults."""
    counts = collections.Counter({"right": 0, "not ours": 0, "fault": 0})
    with contextlib.ExitStack() as stack:
        worker = Worker()
        stack.callback(worker.stop)
        for seed in seeds:
            for part, result, details in (
                each for group in by_kind(batch_of(seed)) for each in verdicts(group, worker.verdict)
            ):
                counts[result] += len(part.descriptions)
                if result == "fault" and shrinks:
                    part = shrunk(part, lambda batch: worker.verdict(batch)[0] == "fault")
                    details = worker.verdict(part)[1] or details
                if result != "right":
                    print(f'{result.upper()} at seed {seed}: --replay "{spelled(part)}"\n{details}', flush=True)
            if (seed + 1) % 10 == 0 or seed == seeds[-1]:
                print(f"seeds {seeds[0]} to {seed}: {dict(counts)}. Go on with --seed {seed + 1}.", flush=True)
    return counts["fault"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="the first one")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--replay", nargs="+", metavar="BATCH", help="judge these, as they were printed, with no child")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", xnnlower.InternalErrorWarning)
    torch.set_num_threads(1)
    shortcuts.take()
    if arguments.replay:
        for text in arguments.replay:
            judge(parsed(text))
        return 0
    # Children inherit warm caches. No runtime starts here, since its threads would not survive a fork.
    for flow in ("transform", "to_backend"):
        program = export(lambda x: torch.nn.functional.max_pool2d(x @ x, 2), [torch.ones(1, 4, 4)])
        lower(program, flow, target="host")
    seeds = range(arguments.seed, arguments.seed + -(-arguments.graphs // BATCH))
    return run(seeds, not arguments.no_shrink) > 0


if __name__ == "__main__":
    sys.exit(main())
