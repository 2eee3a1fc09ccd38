import pytest
import torch

import xnnlower


def pytest_configure(config):
    # With the safety net off, a visitor's bug fails the test instead of costing a node.
    config.addinivalue_line("filterwarnings", f"error::xnnlower.{xnnlower.InternalErrorWarning.__name__}")
    for noisy in ("FutureWarning", "DeprecationWarning"):
        config.addinivalue_line("filterwarnings", f"ignore::{noisy}")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
