"""ExecuTorch's runtime as a program with no Python in it, which an emulator can run and whose memory is its own."""

import dataclasses
import hashlib
import io
import itertools
import re
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from xnnlower.runtime.dtypes import numpy_dtype
from xnnlower.serialization.program import ProgramValue, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.pte_schema import DTYPES
from xnnlower.stock.bundle import Bundle, Runnable
from xnnlower.stock.process import RuntimeFailure
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath, draft_folder

SOURCE = Path(__file__).with_name("runner.cpp")
_LIBRARIES = ("", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized", "_threadpool")
_NONE, _TENSOR, _INT, _DOUBLE, _BOOL = range(5)
SCALAR_TYPES = {name: number for number, (name, _) in DTYPES.items()}
_FAILURES = {10: "failed (the file does not load)", 11: "failed (a call did not succeed)"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    results: list[list[Any]]  # Of each call.
    load_peak: int  # The most that resident memory had grown while loading, in bytes.
    peak: int  # The same, with the calls.
    instructions: list[int]  # Of each call, under the emulator.


@dataclasses.dataclass(frozen=True)
class Runner:
    command: Sequence[FilePath]
    emulated: str = ""  # QEMU's name for the CPU.

    def run(self, file: Runnable, arguments: Sequence[Any], method: str = "forward") -> list[Any]:
        """As `StockProcess.run`."""
        return self.calls(file, [arguments], method).results[0]

    def calls(
        self, file: Runnable, calls: Sequence[Sequence[Any]], method: str = "forward", loader: str = "heap"
    ) -> Outcome:
        """Load the method once, and call it with each list of arguments in turn. runner.cpp names the loaders."""
        bundle = Bundle.of(file)
        expected = read_pte(bundle.pte).methods[method].input_values
        with tempfile.TemporaryDirectory(prefix="xnnlower-") as folder:
            (pte, data), inputs, outputs = bundle.paths(Path(folder)), Path(folder, "calls"), Path(folder, "results")
            inputs.write_bytes(b"".join(_packed(arguments, expected) for arguments in calls))
            command = [*self.command, pte, data or "", method, loader, inputs, outputs]
            finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if status := finished.returncode:
                ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                raise RuntimeFailure.of(_FAILURES.get(status, f"crashed ({ending})"), finished.stderr)
            words = io.BytesIO(outputs.read_bytes())
        before, *peaks = _words(words, 2)
        results = []
        for _ in calls:
            results.append([_unpacked(words) for _ in range(*_words(words, 1))])
            peaks += _words(words, 1)
        marks = [int(count) for count in re.findall(r"\[executed (\d+)\]", finished.stderr)]
        counts = [end - start for start, end in itertools.pairwise(marks)][::2]
        return Outcome(results, peaks[0] - before, peaks[-1] - before, counts)


def compiler_options(package: Path) -> list[str]:
    """For the headers in the `executorch` folder of a wheel."""
    headers = package / "include"
    definitions = ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
    return ["-std=c++17", "-w", *definitions, f"-I{headers}", f"-I{headers}/executorch/runtime/core/portable_type/c10"]


def linked_with(package: Path, compiler: str) -> Path:
    """The runner for the `executorch` folder of a Linux wheel, from version 1.5 on."""
    libraries = [f"-lexecutorch{name}" for name in _LIBRARIES]
    linking = [f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-Wl,--no-as-needed", *libraries]
    return compiled(SOURCE, compiler, [*compiler_options(package), *linking], package / "lib/libexecutorch.so")


def compiled(source: Path, compiler: str, options: Sequence[str], *dependencies: Path) -> Path:
    """Built once, and kept in the user's cache."""
    digest = hashlib.sha256(repr((compiler, options)).encode())
    for path in (source, *dependencies):
        digest.update(path.read_bytes())
    result = platformdirs.user_cache_path("xnnlower", ensure_exists=True) / f"{source.stem}-{digest.hexdigest()[:16]}"
    if not result.exists():
        with draft_folder(result.parent) as folder:
            run_step(f"compiling {source.name}", [compiler, source, *options, "-o", Path(folder, "built")])
            Path(folder, "built").replace(result)
    return result


def run_step(what: str, command: Sequence[FilePath]) -> str:
    try:
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolError(f"{what} needs {command[0]}: {error.strerror}") from error
    if finished.returncode:
        raise ToolError(f"{what} failed: {finished.stderr.strip().rpartition(chr(10))[2]}")
    return finished.stdout


def in_memory_order(argument: Any, expected: Tensor) -> bytes:
    """The runtime reads an input in the order that the file was exported for."""
    return np.asarray(argument).transpose(expected.dim_order).tobytes()


def _packed(arguments: Sequence[Any], expected: Sequence[ProgramValue]) -> bytes:
    parts = [struct.pack("<q", len(arguments))]
    for given, value in zip(arguments, expected, strict=True):
        if isinstance(value, Tensor):
            data = in_memory_order(given, value)
            words = _TENSOR, SCALAR_TYPES[given.dtype.name], given.ndim, *given.shape, *value.dim_order, len(data)
            parts += [np.array(words, "<i8").tobytes(), data]
        elif isinstance(given, float):
            parts.append(struct.pack("<qd", _DOUBLE, given))
        elif isinstance(given, int):
            parts.append(struct.pack("<qq", _BOOL if isinstance(given, bool) else _INT, given))
        elif given is None:
            parts.append(struct.pack("<q", _NONE))
        else:
            raise RuntimeFailure(f"the runner takes tensors, numbers and None, but no {type(given).__name__}")
    return b"".join(parts)


def _words(file: io.BytesIO, count: int) -> list[int]:
    return list(struct.unpack(f"<{count}q", file.read(8 * count)))


def _unpacked(file: io.BytesIO) -> Any:
    (tag,) = _words(file, 1)
    if tag != _TENSOR:
        return None if tag == _NONE else struct.unpack({_INT: "<q", _DOUBLE: "<d", _BOOL: "<?7x"}[tag], file.read(8))[0]
    scalar_type, rank = _words(file, 2)
    sizes, order = _words(file, rank), _words(file, rank)
    flat = np.frombuffer(file.read(*_words(file, 1)), numpy_dtype(DTYPES[scalar_type][0]))
    return flat.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in range(rank)]).copy()
