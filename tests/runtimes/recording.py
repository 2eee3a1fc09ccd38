"""A pytest plugin that keeps each file that the tests run on the stock runtime, with its calls and eager's answers.

python -m pytest -p tests.runtimes.recording --record FOLDER tests/backend
"""

import dataclasses
import hashlib
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Call:
    arguments: list
    expected: list | None = None  # None if the test did not compare the results with `assert_matches`.
    tolerance: float = 0.0


@dataclasses.dataclass
class Case:
    test: str
    pte: bytes
    method: str
    calls: list[Call]


_cases = []
_latest = {}  # The id of a list of results -> the list, which keeps the id taken, and its call.


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, required=True, help="the folder for the cases")


def pytest_configure(config):
    """Runs before the tests import these two functions."""
    import tests.conftest  # noqa: F401  (loads the libraries in their order)
    from tests import lowering

    load, assert_matches = lowering.load_stock, lowering.assert_matches

    def recording_load(pte, method="forward"):
        run, case = load(pte, method), Case("", bytes(pte), method, [])
        _cases.append(case)

        def recording_run(*arguments):
            call = Call(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), list(arguments)))
            results = run(*arguments)
            case.calls.append(call)
            _latest[id(results)] = results, call
            return results

        return recording_run

    def recording_assertion(results, expected, tolerance=1e-5):
        assert_matches(results, expected, tolerance)
        if id(results) in _latest:
            call = _latest[id(results)][1]
            call.expected, call.tolerance = [x.detach().clone() for x in pytree.tree_leaves(expected)], tolerance

    lowering.load_stock, lowering.assert_matches = recording_load, recording_assertion
    config.option.record.mkdir(parents=True, exist_ok=True)


@pytest.fixture(autouse=True)
def _saved(request):
    yield
    for number, case in enumerate(_cases):
        if any(call.expected for call in case.calls):
            case.test = f"{request.node.nodeid}#{number}"
            name = hashlib.sha256(case.test.encode()).hexdigest()[:16]
            (request.config.option.record / f"{name}.case").write_bytes(pickle.dumps(case))
    _cases.clear()
    _latest.clear()
