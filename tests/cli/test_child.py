import os
import subprocess
import sys

import pytest

from xnnlower.support.child import Child, Crash

MODULE = "importlib:import_module"


def test_results_errors_and_crashes_reach_the_caller():
    with Child(MODULE, "os") as child:
        first = child.call("getpid")
        assert first != os.getpid()
        child.call("write", 1, b"native output")
        assert child.log.read_text() == "native output"
        with pytest.raises(FileNotFoundError):
            child.call("stat", "no such file")
        with pytest.raises(Crash, match="SIGABRT"):
            child.call("abort")
        second = child.call("getpid")
        assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)
    assert not child.log.parent.exists()


def test_child_that_cannot_start_is_a_crash():
    with Child("no_such_module:Worker") as child, pytest.raises(Crash, match="exit status 1"):
        child.call("anything")


@pytest.mark.parametrize("as_file", [True, False])
def test_script_without_a_main_guard_runs_once(tmp_path, as_file):
    """Code that is no file stands for a notebook."""
    code = f"from xnnlower.support.child import Child\nwith Child({MODULE!r}, 'math') as c: print(c.call('sqrt', 4))"
    (tmp_path / "script.py").write_text(code + "\nopen('runs', 'a').write('x')")
    script = ["script.py"] if as_file else ["-c", (tmp_path / "script.py").read_text()]
    finished = subprocess.run([sys.executable, *script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (finished.stdout, finished.stderr, (tmp_path / "runs").read_text()) == ("2.0\n", "", "x")
