"""Mutation fuzzer: every damaged file must either run, or be refused with FormatError or InputError.

    python -m tests.runtime.fuzz --count 20000

A case's number decides its seed file and its damage, so `--first N --count 1` repeats case N.
"""

import argparse
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.runtime.graph_cases import CASES
from tests.runtime.programs import PARTITIONERS, PROGRAMS, one_delegate_for_each_op, partly_delegated
from xnnlower.serialization.blob import write_blob

WORKER = (sys.executable, "-m", "tests.runtime.fuzz_worker")
REPOSITORY = Path(__file__).parents[2]
# glibc then overwrites freed memory, and numpy's BLAS reserves no memory for threads.
ENVIRONMENT = {"MALLOC_PERTURB_": "165", "OPENBLAS_NUM_THREADS": "1"}


def make_seeds():
    cases = {name: make() for name, make in CASES.items()}
    programs = {f"{name}-{by}": make(by) for name, make in PROGRAMS.items() for by in PARTITIONERS}
    programs |= {make.__name__: make() for make in (one_delegate_for_each_op, partly_delegated)}
    return {
        "blobs": {
            name: {"blob": write_blob(case.graph), "named_data": case.named_data, "inputs": case.inputs}
            for name, case in cases.items()
        },
        "programs": {
            name: {"pte": program.pte, "data": program.data, "inputs": program.inputs}
            for name, program in programs.items()
        },
    }


def fuzz(seeds, first, count):
    """The number of cases that ran and were refused, and a description of each fault."""
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seeds.pickle")
        path.write_bytes(pickle.dumps(seeds))
        while len(outcomes) < count:
            command = [*WORKER, path, str(first + len(outcomes)), str(first + count)]
            worker = subprocess.run(
                command, capture_output=True, text=True, cwd=REPOSITORY, env=os.environ | ENVIRONMENT
            )
            if not worker.stdout:
                raise RuntimeError(f"the worker did not start:\n{worker.stderr}")
            outcomes.update(line.split(" ", 1) for line in worker.stdout.splitlines())
            if code := worker.returncode:
                cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
                last = next(reversed(outcomes))
                outcomes[last] = f"fault {outcomes[last].removeprefix('started ')}: {cause}"
    faults = [f"case {number}, {outcome}" for number, outcome in outcomes.items() if outcome.startswith("fault")]
    return Counter(outcome.split()[0] for outcome in outcomes.values()), faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    arguments = parser.parse_args()
    tally, faults = fuzz(make_seeds(), arguments.first, arguments.count)
    print(*faults, dict(tally), sep="\n")
    sys.exit(bool(faults))
