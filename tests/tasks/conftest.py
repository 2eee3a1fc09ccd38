import contextlib
import functools

import pytest

from tests.cli.conftest import process, xnnlower  # noqa: F401
from tests.tasks import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model, which tests only read."""
    return functools.cache(functools.partial(tiny.saved, folder=tmp_path_factory.mktemp("mes modèles")))


@pytest.fixture(scope="module", autouse=True)
def one_process(process):  # noqa: F811
    """Starting a child costs an import of torch, so the tests share one."""
    with pytest.MonkeyPatch.context() as patch:
        for user in ("tools.lowering", "tools.predicting", "pipeline.quantizing"):
            patch.setattr(f"xnnlower.{user}.StockProcess", lambda threads=1: contextlib.nullcontext(process))
        yield
