import gc

import pytest
import torch

import xnnlower.stock.runtime  # noqa: F401  (loads ExecuTorch's libraries in the order that they need)
from tests import claims, shortcuts
from xnnlower.backend.frontend import emitter


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="run up to 200 OpInfo samples of each operator")


def pytest_configure(config):
    # With the safety net off, a visitor's bug fails the test instead of costing a node.
    config.addinivalue_line("filterwarnings", "error::xnnlower.InternalErrorWarning")
    for noisy in ("FutureWarning", "DeprecationWarning"):
        config.addinivalue_line("filterwarnings", f"ignore::{noisy}")
    torch.set_num_threads(1)
    shortcuts.take()
    emitter.visit = claims.audited(emitter.visit)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all of torch.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
