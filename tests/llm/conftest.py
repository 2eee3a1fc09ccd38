import contextlib
import functools

import pytest

from tests.cli.conftest import xnnlower  # noqa: F401  (a fixture)
from tests.llm import tiny
from xnnlower.hub.decoders.tracing import trace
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


@pytest.fixture(scope="session")
def traced():
    """Each family is traced once. A test that changes the graph copies it."""

    @functools.cache
    def of(family):
        return trace(
            tiny.decoder(family, **{"num_hidden_layers": 1} if family != "gemma3_text" else {}), 256, tiny.TEXT
        )

    return of
