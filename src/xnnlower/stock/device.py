"""Times files on an Android phone, through adb and ExecuTorch's `executor_runner`."""

import contextlib
import functools
import hashlib
import os
import re
import shlex
import shutil
import statistics
import struct
import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from xnnlower.runtime.timing import medians_in_turns
from xnnlower.serialization.program import ProgramValue, Tensor
from xnnlower.serialization.pte import read_pte
from xnnlower.stock.process import RuntimeFailure
from xnnlower.stock.runner import in_memory_order
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath

_ROUNDS = 4
_RUNS_OF_A_LAYER = 16
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_STATUS = re.compile(r"xnnlower-status=(\d+)")


class DeviceError(ToolError):
    """There is no phone to use, or it went away."""


class Device(contextlib.AbstractContextManager):
    """Inside its `with` block, the phone holds a folder with the runner. It is also what `tune=` takes."""

    def __init__(self, runner: FilePath, serial: str | None = None) -> None:
        if not os.path.isfile(runner):
            raise ToolError(f"can't read {runner}: --device takes the path of an executor_runner built for Android")
        if (adb := shutil.which("adb")) is None:
            raise DeviceError("adb is not on the PATH; it comes with Android's platform tools")
        self._runner = Path(runner).absolute()
        self.serial = _chosen_serial(adb, serial or os.environ.get("ANDROID_SERIAL"))
        self._adb = [adb, "-s", self.serial]
        self._folder = f"/data/local/tmp/xnnlower-{uuid.uuid4().hex}"
        self.fault: ToolError | None = None  # The first one in tuning, which the compiler's safety net would hide.

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # This shell ends with the connection, so the phone cleans up even if the cable is pulled.
            removal = shlex.quote(shlex.join(["rm", "-rf", self._folder]))
            command, quiet = f"trap {removal} EXIT; trap exit HUP TERM; cat > /dev/null", subprocess.DEVNULL
            self._cleaner = subprocess.Popen(
                [*self._adb, "shell", command], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
            )
            stack.push(self)
            self._shell("mkdir", self._folder)
            self._push(self._runner, "runner")
            self._shell("chmod", "755", f"{self._folder}/runner")
            self.name = " ".join(
                self._shell("getprop", name).strip() for name in ("ro.product.model", "ro.soc.model")
            ).strip()
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ToolError):
            self._shell("rm", "-rf", self._folder)
        with self._cleaner, contextlib.suppress(subprocess.TimeoutExpired), contextlib.ExitStack() as stack:
            stack.callback(self._cleaner.kill)
            self._cleaner.communicate(timeout=5)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # ExecuTorch copies graphs with their nodes' meta, which holds the phone.

    @functools.cached_property
    def machine(self) -> str:
        return f"{self.name}, executor_runner {hashlib.sha256(self._runner.read_bytes()).hexdigest()[:16]}"

    def times(self, delegates: Mapping[str, Any], inputs: list[Any], threads: int) -> dict[str, float]:
        """For the tuner: the milliseconds of each encoded delegate."""
        from xnnlower.stock.wrapping import as_program  # Imports the exporter.

        if self.fault is not None:
            raise self.fault
        try:
            files = {name: as_program(delegate, inputs) for name, delegate in delegates.items()}
            return self.milliseconds(files, inputs, threads, _RUNS_OF_A_LAYER)
        except ToolError as error:
            self.fault = error
            raise

    def milliseconds(
        self, files: Mapping[str, bytes], arguments: Sequence[Any], threads: int, runs: int
    ) -> dict[str, float]:
        """The median time of each file's `forward`. They take turns, since a phone slows down as it warms up."""
        rounds = min(_ROUNDS, runs)
        expected = read_pte(next(iter(files.values()))).methods["forward"].input_values
        pairs = zip(arguments, expected, strict=True)
        inputs = [self._stored(_raw(*pair), f"input{number}") for number, pair in enumerate(pairs)]
        options = [f"--inputs={','.join(inputs)}", f"--cpu_threads={threads}", "--print_output=none"]
        # The first execution of each turn sets the graph up, and does not count.
        options.append(f"--num_executions={1 + -(-runs // rounds)}")
        timers = {
            name: functools.partial(self._seconds, f"--model_path={self._stored(pte, f'{number}.pte')}", *options)
            for number, (name, pte) in enumerate(files.items())
        }
        return medians_in_turns(timers, rounds=rounds, warmup=0)

    def _seconds(self, *options: str) -> float:
        times = _ITERATION.findall(self._shell(f"{self._folder}/runner", *options))
        if len(times) < 2:
            raise DeviceError(
                "executor_runner printed no times; build it from ExecuTorch 1.4 or later, "
                "with EXECUTORCH_ENABLE_LOGGING=ON and EXECUTORCH_PAL_DEFAULT=posix"
            )
        return statistics.median(map(float, times[1:])) / 1000

    def _stored(self, data: bytes, name: str) -> str:
        with tempfile.TemporaryDirectory(prefix="xnnlower-") as folder:
            Path(folder, name).write_bytes(data)
            return self._push(Path(folder, name), name)

    def _push(self, path: Path, name: str) -> str:
        status, output = _output_of([*self._adb, "push", path, f"{self._folder}/{name}"])
        if status:
            raise DeviceError(f"can't copy to the phone {self.serial}: {_last_line(output)}")
        return f"{self._folder}/{name}"

    def _shell(self, *words: str) -> str:
        """adb's own exit status does not tell a failed command from a lost phone, so the shell prints the command's."""
        _, output = _output_of([*self._adb, "shell", f"{shlex.join(words)} 2>&1; echo xnnlower-status=$?"])
        if not (match := _STATUS.search(output)):
            raise DeviceError(f"the connection to the phone {self.serial} was lost: {_last_line(output)}")
        output = output[: match.start()]
        if status := int(match[1]):
            # ExecuTorch logs a cause first, with the level E or F, and its consequences after it.
            cause = re.search(r"^[EF] .*?\] (.+)", output, re.MULTILINE)
            what = f"{words[0].rpartition('/')[2]} failed on the phone, with exit status {status}"
            raise RuntimeFailure(f"{what}: {cause[1].strip() if cause else _last_line(output)}")
        return output


def connected(runner: FilePath | None, serial: str | None, stack: contextlib.ExitStack) -> Device | None:
    """The phone of a command's options, if they name one."""
    if runner is None and serial is not None:
        raise ToolError("--serial chooses the phone for --device, so it needs --device")
    return None if runner is None else stack.enter_context(Device(runner, serial))


@contextlib.contextmanager
def raising_faults(phone: Device | None) -> Iterator[None]:
    """Around tuning, which would otherwise end in a file that only seems tuned."""
    try:
        yield
    finally:
        if phone and phone.fault:
            raise phone.fault


def _chosen_serial(adb: str, wanted: str | None) -> str:
    status, listing = _output_of([adb, "devices"])
    if status:
        raise DeviceError(f"`adb devices` failed: {_last_line(listing)}")
    states = dict(re.findall(r"^([^\t\n]+)\t(.+)$", listing, re.MULTILINE))
    if not states:
        raise DeviceError("no phone is connected; plug one in, and turn on USB debugging")
    if wanted is None and len(states) > 1:
        raise DeviceError(f"several phones are connected ({', '.join(states)}); choose one with --serial")
    serial = wanted or next(iter(states))
    if serial not in states:
        raise DeviceError(f"no phone has the serial {serial}; connected: {', '.join(states)}")
    if states[serial] != "device":
        raise DeviceError(f"the phone {serial} is not ready ({states[serial]}); unlock it, and allow USB debugging")
    return serial


def _output_of(command: Sequence[FilePath]) -> tuple[int, str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    finished = subprocess.run(command, text=True, errors="replace", **pipes)  # type: ignore[call-overload]
    return finished.returncode, finished.stdout


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2] or "it printed nothing"


def _raw(argument: Any, expected: ProgramValue) -> bytes:
    """executor_runner takes a dynamic input only at its largest size, so the example is repeated up to that."""
    if isinstance(expected, Tensor):
        for axis, size in enumerate(expected.sizes):
            argument = argument.take(range(size), axis, mode="wrap")
        return in_memory_order(argument, expected)
    if isinstance(argument, str):
        raise ToolError("executor_runner can't pass a string to a model")
    return b"" if argument is None else struct.pack({bool: "<?", int: "<q", float: "<d"}[type(argument)], argument)
