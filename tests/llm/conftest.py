import contextlib

import pytest

from tests.cli.conftest import xnnlower  # noqa: F401  (a fixture)
from xnnlower.stock.process import StockProcess


@pytest.fixture(scope="module")
def shared_child():
    """Starting a child costs an import of torch, so the tests of a file share one."""
    with StockProcess() as process, pytest.MonkeyPatch.context() as patch:
        for user in ("llm_export", "llm_timing", "generating"):
            patch.setattr(f"xnnlower.tools.{user}.StockProcess", lambda threads=1: contextlib.nullcontext(process))
        yield process
