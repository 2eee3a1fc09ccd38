import gc

import pytest
import torch
from torch._export import utils as export_utils

import xnnlower.stock.runtime  # noqa: F401  (loads ExecuTorch's libraries in the order that they need)


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="run up to 200 OpInfo samples of each operator")


def pytest_configure(config):
    # With the safety net off, a visitor's bug fails the test instead of costing a node.
    config.addinivalue_line("filterwarnings", "error::xnnlower.InternalErrorWarning")
    for noisy in ("FutureWarning", "DeprecationWarning"):
        config.addinivalue_line("filterwarnings", f"ignore::{noisy}")
    torch.set_num_threads(1)
    _remember_operator_scans()


def _remember_operator_scans():
    """torch searches all of its operators several times in each export, which takes longer than a small model does."""
    scan, found = export_utils._collect_all_valid_cia_ops_for_namespace, {}

    def remembered(namespace):
        key = namespace, tuple(namespace)
        if key not in found:
            found[key] = scan(namespace)
        return set(found[key])

    export_utils._collect_all_valid_cia_ops_for_namespace = remembered


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all of torch.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
