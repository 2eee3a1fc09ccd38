"""macOS and Windows, as far as their wheels tell. stored/wheels.json lists their libraries and the exports that matter.

The lists come from `unzip -l` and `llvm-nm -gU`. Nothing here runs on those systems.
"""

import importlib.machinery
import importlib.util
import json
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli import models
from xnnlower import runtime, tools
from xnnlower.runtime import library, thread_pool
from xnnlower.stock import runtime as stock_runtime

STORED = Path(__file__).parent / "stored"
WHEELS = json.loads((STORED / "wheels.json").read_text())
MACOS_EXPORTS = {name for names in WHEELS["macos"]["exports"].values() for name in names.split()}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes the executorch package seem to hold just the libraries of another wheel."""
    find_spec = importlib.util.find_spec

    def install(system):
        for name in WHEELS[system]["libraries"]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        package = importlib.machinery.ModuleSpec("executorch", None, is_package=True)
        package.submodule_search_locations.append(str(tmp_path))
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name, *rest: package if name == "executorch" else find_spec(name, *rest)
        )
        monkeypatch.setattr(stock_runtime, "executorch", types.SimpleNamespace(__path__=[str(tmp_path)]))
        library.xnnpack.cache_clear()

    yield install
    library.xnnpack.cache_clear()


def test_macos_has_the_libraries_and_all_but_two_functions(installed):
    installed("macos")
    assert library._find_library().name == "libexecutorch_backend_xnnpack.dylib"
    assert stock_runtime.core_library().name == "libexecutorch.dylib"
    assert stock_runtime._SET_OPTION in WHEELS["macos"]["exports"]["lib/libexecutorch.dylib"].split()
    called = {
        *re.findall(r"(\w+)\(", library._DECLARATIONS),
        library.SHARED_POOL,
        library.SHARED_POOL_HANDLE,
        library.SHARED_POOL_SIZE,
    }
    assert called - MACOS_EXPORTS == {"pthreadpool_create", "pthreadpool_destroy"}


def test_runtime_borrows_executorchs_threads_with_the_exports_of_macos(monkeypatch):
    class OnlyExported:
        def __getattr__(self, name):
            if name not in MACOS_EXPORTS:
                raise AttributeError(name)
            return getattr(library.xnnpack(), name)

    monkeypatch.setattr(thread_pool, "xnnpack", OnlyExported)
    arrays = np.load(STORED / "float_cnn.npz")
    for threads in (None, 1, None):
        with runtime.load(STORED / "float_cnn.pte", threads) as model:
            np.testing.assert_allclose(model(arrays["input"])[0], arrays["eager"], atol=1e-5)
    with pytest.raises(runtime.LibraryError, match="not on 999"):
        runtime.load(STORED / "float_cnn.pte", 999)


def test_commands_with_the_libraries_of_windows(installed, tmp_path):
    installed("windows")
    model, (image,) = models.cnn()
    report = tools.lower((model, image), tmp_path / "out.pte")
    assert report.verification.passed and any("weight cache" in note for note in report.notes)
    torch.testing.assert_close(stock_runtime.load(tmp_path / "out.pte")(image)[0], model(image))
    assert tools.inspect(tmp_path / "out.pte").methods[0].delegates
    assert tools.run(tmp_path / "out.pte", image).runtime == "executorch"
    for attempt in (
        lambda: tools.profile(tmp_path / "out.pte"),
        lambda: tools.lower((model, image), tmp_path / "out.pte", tune=True),
    ):
        with pytest.raises(tools.ToolError, match=r"^this executorch wheel has no XNNPACK library[^\n]*$"):
            attempt()
