import concurrent.futures
import signal
import subprocess
import sys

import pytest

from xnnlower import tools
from xnnlower.support.files import replacing

WRITE = """
import signal
from xnnlower.support.files import replacing
{}
with replacing("model.pte") as file:
    file.write(b"new")
    signal.raise_signal(signal.{})
"""


@pytest.mark.parametrize(
    ("name", "handling", "status", "content"),
    [
        ("SIGTERM", "", -signal.SIGTERM, "old"),
        ("SIGHUP", "signal.signal(signal.SIGHUP, signal.SIG_DFL)", -signal.SIGHUP, "old"),
        ("SIGTERM", "signal.signal(signal.SIGTERM, lambda *_: None)", 0, "new"),
    ],
)
def test_signal_does_what_it_would_have_and_leaves_no_draft(tmp_path, name, handling, status, content):
    (tmp_path / "model.pte").write_text("old")
    assert subprocess.run([sys.executable, "-c", WRITE.format(handling, name)], cwd=tmp_path).returncode == status
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.pte": content}


def test_signal_removes_a_folder_of_drafts(tmp_path):
    script = """
import signal
from xnnlower.support.files import draft_folder
with draft_folder(".") as drafts:
    (drafts / "model.pte").touch()
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_writing_leaves_the_handlers_as_they_were_on_any_thread(tmp_path):
    def write(name):
        with replacing(tmp_path / name) as file:
            file.write(b"new")

    before = signal.getsignal(signal.SIGTERM)
    write("main")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(write, "other").result()
    assert signal.getsignal(signal.SIGTERM) is before and (tmp_path / "other").read_text() == "new"


def test_command_cleans_up_though_it_is_told_twice(xnnlower, monkeypatch, tmp_path):
    def run(**options):
        (tmp_path / "scratch").touch()
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            (tmp_path / "scratch").unlink()

    monkeypatch.setattr(tools, "run", run)
    outcome = xnnlower("run", "model.pte")
    assert (outcome.status, outcome.stderr, list(tmp_path.iterdir())) == (143, "", [])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
