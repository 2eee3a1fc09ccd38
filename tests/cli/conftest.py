import contextlib
import dataclasses
import json

import pytest
import torch

from tests.cli import models
from xnnlower import tools
from xnnlower.cli.main import main
from xnnlower.stock.process import StockProcess


@dataclasses.dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def error(self):
        """The one line that a bad input gets."""
        assert (self.status, self.stdout) == (2, "")
        assert "Traceback" not in self.stderr and "--debug" not in self.stderr
        last = self.stderr.splitlines()[-1]
        assert last.startswith("xnnlower: error: ")
        return last


@pytest.fixture
def xnnlower(capfd, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder of .pte and .pt2 files, which tests only read."""
    folder = tmp_path_factory.mktemp("mes modèles")
    for build in (models.cnn, models.difference, models.error_function):
        tools.lower(build(), folder / f"{build.__name__}.pte", check=False)
    torch.export.save(torch.export.export(*models.cnn()), folder / "cnn.pt2")
    torch.export.save(models.difference(), folder / "difference.pt2")
    return folder


@pytest.fixture(scope="session")
def process():
    with StockProcess() as process:
        yield process


@pytest.fixture
def one_process(process, monkeypatch):
    """Starting a child costs an import of torch, so tests that are not about the child share one."""
    for user in ("tools.lowering", "tools.verifying", "tools.running", "tools.profiling", "pipeline.quantizing"):
        monkeypatch.setattr(f"xnnlower.{user}.StockProcess", lambda threads=1: contextlib.nullcontext(process))
