import contextlib

import pytest

from tests.cli.conftest import xnnlower  # noqa: F401  (a fixture)
from xnnlower.stock.process import StockProcess


@pytest.fixture(scope="session")
def child():
    """Starting one costs an import of torch."""
    with StockProcess() as process:
        yield process


@pytest.fixture(scope="module")
def shared_child(child):
    with pytest.MonkeyPatch.context() as patch:
        for user in ("llm_export", "llm_timing", "generating"):
            patch.setattr(f"xnnlower.tools.{user}.StockProcess", lambda threads=1: contextlib.nullcontext(child))
        yield child
