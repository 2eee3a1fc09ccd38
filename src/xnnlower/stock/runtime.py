"""ExecuTorch's own runtime, set up as it is on a phone."""

import ctypes
import importlib
import os
from pathlib import Path
from typing import Any

import executorch
import torch  # noqa: F401  (the bindings link against it)

# executorch.runtime wraps these bindings thinly, but imports the whole exporter, which triples the start-up time.
from executorch.extension.pybindings import _C as bindings

# isort: split
# The kernels for quantizing outside a delegate. Loaded first, they tie XNNPACK to torch's own copy of cpuinfo, in which
# it misreads the CPU's features from torch 2.15 on.
import executorch.kernels.quantized

# executorch::runtime::set_option(const char*, Span<BackendOption>), which has no Python binding.
_SET_OPTION = "_ZN10executorch7runtime10set_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"


class _BackendOption(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 64), ("value", ctypes.c_bool), ("rest_of_variant", ctypes.c_char * 259))


class _OptionSpan(ctypes.Structure):
    _fields_ = (("first", ctypes.POINTER(_BackendOption)), ("count", ctypes.c_size_t))


class LoadedMethod:
    """One method of a .pte file. Call it with tensors to get the list of its outputs."""

    def __init__(self, program: Any, method: str) -> None:
        self._program = program  # The method points into the program's memory.
        self._method = program.load_method(method)

    def __call__(self, *inputs: Any) -> list[Any]:
        return list(self._method(inputs))


def load(path: str | os.PathLike[str], method: str = "forward", data: str | None = None) -> LoadedMethod:
    """Load from a file with XNNPACK's weight cache on, as the Android and Apple builds do.

    Loading from bytes, or without the cache, hides constants that would dangle on the device.
    The cache stays on for the rest of the process. `data` is a .ptd file, if weights were saved apart.
    """
    return LoadedMethod(load_program(path, data), method)


def load_module(path: str | os.PathLike[str], data: str | None = None) -> Any:
    """ExecuTorch's Module as Android and iOS build it: each method has memory of its own. Call its `run_method`."""
    _enable_weight_cache()
    return bindings._load_for_executorch(os.fspath(path), data)


def load_program(path: str | os.PathLike[str], data: str | None = None, **tracing: Any) -> Any:
    """Methods that are loaded from one program share their memory, and so their state."""
    _enable_weight_cache()
    verification = bindings.Verification.InternalConsistency
    return bindings._load_program(os.fspath(path), program_verification=verification, data_path=data, **tracing)


def set_threads(count: int) -> None:
    """Resize the runtime's one thread pool. Call this before `load`: a loaded method keeps the old pool's address."""
    if bindings._threadpool_get_thread_count() != count:
        bindings._unsafe_reset_threadpool(count)


def kernel_names() -> set[str]:
    """The operators that can run outside a delegate, such as "aten::add.out"."""
    return set(bindings._get_operator_names())


def core_library() -> Path | None:
    """The Windows wheel has none: its runtime is inside the bindings, so its weight cache can't be turned on."""
    return next((path for folder in executorch.__path__ for path in Path(folder).glob("lib/libexecutorch.*")), None)


def load_llm_kernels() -> None:
    """Phones link them. Here they are a library apart, which also defines their operators in torch."""
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")


def _enable_weight_cache() -> None:
    if (library := core_library()) is None:
        return
    set_option = ctypes.CDLL(str(library))[_SET_OPTION]
    set_option.argtypes = (ctypes.c_char_p, _OptionSpan)
    option = _BackendOption(b"weight_cache_enabled", True)
    if status := set_option(b"XnnpackBackend", _OptionSpan(ctypes.pointer(option), 1)):
        raise RuntimeError(f"ExecuTorch refused to turn on XNNPACK's weight cache, with error {status:#x}")
