"""Damages seed files and feeds them to the reader and the runtime, under a cap on memory and CPU time.

It is started by fuzz.py, and prints a line before and after each case, so that a crash is traced to its case.
"""

import contextlib
import pickle
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

from tests.runtime.damage import damage_bytes, damage_graph, nudge
from xnnlower.runtime import InputError, load, profile
from xnnlower.runtime.dtypes import argument_dtype
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.profiler import describe_operators
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.errors import FormatError

MEMORY_CAP = 1 << 30
CPU_SECONDS = 5


def run_blob(seed, chance):
    with Executor(read_blob(damage_bytes(seed["blob"], chance)), seed["named_data"], profile=True) as executor:
        executor.run(seed["inputs"])
        describe_operators(executor, [executor.operator_timings()])


def run_graph(seed, chance):
    graph = damage_graph(read_blob(seed["blob"]), chance)
    with Executor(graph, seed["named_data"]) as executor:
        inputs = [graph.values[value_id] for value_id in graph.inputs.values()]
        executor.run([np.ones(value.dims, argument_dtype(value.datatype)) for value in inputs])
        for _ in range(4):
            with contextlib.suppress(InputError):
                executor.run([np.ones(nudge(value.dims, chance), argument_dtype(value.datatype)) for value in inputs])


def run_program(seed, chance):
    files = [seed["pte"], *seed["data"]]
    victim = chance.randrange(len(files))
    files[victim] = damage_bytes(files[victim], chance)
    profile(files[0], runs=1, data=files[1:])
    with load(files[0], threads=1, data=files[1:]) as model:
        model(*seed["inputs"])


def main(seeds_path, first, stop):
    seeds = pickle.loads(Path(seeds_path).read_bytes())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    for number in range(first, stop):
        chance = random.Random(number)
        run = (run_program, run_blob, run_graph)[number % 3]
        candidates = seeds["programs" if run is run_program else "blobs"]
        name = chance.choice(sorted(candidates))
        print(number, "started", name, flush=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process, even inside XNNPACK.
        try:
            run(candidates[name], chance)
            outcome = "ran"
        except (FormatError, InputError):
            outcome = "refused"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome = f"fault {name}: {error!r} at {Path(place.filename).name}:{place.lineno}"
        print(number, outcome, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
