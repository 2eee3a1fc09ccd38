"""The files of the operator tests, which recording.py has kept, on other releases and on emulated Arm CPUs."""

import functools
import os
import pickle
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from tests.runtimes.replaying import replay
from tests.runtimes.wheels import RELEASES, runner_of
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.graph import Datatype, Op
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import INT64_RESULTS, requirements_of
from xnnlower.stock.emulator import CPUS, emulator
from xnnlower.stock.process import RuntimeFailure

FOLDER = Path(os.environ.get("XNNLOWER_CASES", "build/cases"))
CASES = [pickle.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.case"))]
assert CASES, "no cases were recorded; run: make cases"
OLD_HALF_TANH = 2**-9  # Before 1.5, that kernel is off by up to four steps of float16. docs/deployment.md says so.
FAULTS_BEFORE_1_4 = {
    "test_mean_of_int64": "mean sums in float16 and overflows",
    "test_whatever_is_declined_has_a_kernel[dtype1]": "log_softmax refuses float16",
}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.test.rpartition("/")[2])


def calls_of(case):
    """With several sizes, each first meets a fresh plan of memory: the smallest call goes first."""
    calls = [(call.arguments, call.expected, call.tolerance) for call in case.calls]

    def size(call):
        return sum(x.numel() for x in call[0] if isinstance(x, torch.Tensor))

    has_state = "aten::copy_.default" in read_pte(case.pte).methods[case.method].operators or "state" in case.test
    return calls if has_state else sorted(calls, key=size)


def has_half_tanh(case):
    graphs = [read_blob(call.delegate.blob) for call in read_pte(case.pte).methods[case.method].delegate_calls]
    results = (graph.values[node.outputs[0]] for graph in graphs for node in graph.nodes if node.op is Op.Tanh)
    return any(value.datatype is Datatype.FP16 for value in results)


@each_case
@pytest.mark.parametrize("release", RELEASES)
def test_release(release, case):
    for test, fault in FAULTS_BEFORE_1_4.items():
        if test in case.test and Version(release) < Version("1.4"):
            pytest.skip(f"outside the delegate, ExecuTorch's own {fault}")
    runner, needs = runner_of(release), requirements_of(read_pte(case.pte))
    if Version(release) < Version(needs.runtime):
        if needs.runtime == INT64_RESULTS:
            pytest.skip("a file with an int64 result is made only for a named runtime, and may crash an older one")
        with pytest.raises(RuntimeFailure, match="does not load"):
            replay(runner, case.pte, calls_of(case), case.method)
        return
    calls = calls_of(case)
    if Version(release) < Version("1.5") and has_half_tanh(case):
        calls = [(arguments, expected, max(tolerance, OLD_HALF_TANH)) for arguments, expected, tolerance in calls]
    try:
        replay(runner, case.pte, calls, case.method)
    except RuntimeFailure as failure:
        if "Missing operator" in str(failure) or "kernel '" in str(failure):
            pytest.skip(f"an operator outside the delegates is newer than this release: {failure}")
        raise


@each_case
@pytest.mark.parametrize("cpu", sorted(set(CPUS.values())))
def test_arm(cpu, case):
    replay(_emulator(cpu), case.pte, calls_of(case), case.method)


_emulator = functools.cache(emulator)
