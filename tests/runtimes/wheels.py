"""A runner for each release of ExecuTorch, from its wheel alone. The torch that each one wants takes gigabytes."""

import functools
import platform
import sysconfig
from pathlib import Path

import torch

from xnnlower.stock.emulator import unpacked_wheel
from xnnlower.stock.runner import SOURCE, Runner, compiled, compiler_options, linked_with

RELEASES = ["1.0.1", "1.1.0", "1.3.1", "1.4.1", "1.6.0"]
_HEADERS = Path(__file__).with_name("include")


@functools.cache
def runner_of(release):
    package, minor = unpacked_wheel(release, f"manylinux_2_28_{platform.machine()}"), int(release.split(".")[1])
    if minor >= 5:
        return Runner([linked_with(package, "c++")])
    # These have the runtime inside their Python extension, which takes cpuinfo and BLAS from torch. Its bindings are
    # never called, so any torch will do.
    (extension,) = package.glob("extension/pybindings/_portable_lib*.so")
    libraries = [str(path) for path in (extension, *package.glob("backends/qualcomm/libqnn_executorch_backend.so"))]
    python = sysconfig.get_config_var("LIBDIR")
    folders = [extension.parent, package / "backends/qualcomm", Path(torch.__file__).with_name("lib"), python]
    options = [f"-I{_HEADERS}", f"-DMINOR_VERSION={minor}", *compiler_options(package), "-Wl,--no-as-needed"]
    options += [*libraries, f"-L{python}", f"-lpython{sysconfig.get_python_version()}", "-Wl,--allow-shlib-undefined"]
    options += ["-DXNNLOWER_NO_OPTIONS"] * (minor < 4)  # So their weight cache stays off.
    runner = compiled(SOURCE, "c++", options, *_HEADERS.rglob("*.h"))
    return Runner(["env", f"LD_LIBRARY_PATH={':'.join(map(str, folders))}", runner])
