"""ExecuTorch's aarch64 libraries under qemu-user. It shows what a phone's kernels compute, and counts instructions."""

import re
import shutil
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import platformdirs
from packaging.version import Version

from xnnlower.backend import cpus
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import LLM_KERNELS
from xnnlower.stock.runner import SOURCE, Runner, compiled, linked_with, run_step
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath, draft_folder
from xnnlower.support.report import Progress, no_progress

# QEMU's CPU for each Arm target. `max` has all that the installed QEMU can emulate.
CPUS = {name: cpu.emulated_as for name, cpu in cpus.CPUS.items() if cpu.emulated_as}
# QEMU 7.2 gets SME's products of integers wrong, and has no SME2. Without SME, XNNPACK takes its i8mm kernels.
_FEATURES = {"max": "max,sme=off"}
QEMU, CROSS_COMPILER = "qemu-aarch64", "aarch64-linux-gnu-g++"
NOT_A_TIME = "A count of instructions is not a time: it sees neither caches nor how long an instruction takes."


def emulator(cpu: str, progress: Progress = no_progress) -> Runner:
    """The first use downloads ExecuTorch's aarch64 wheel and builds the runner. Raises ToolError."""
    if missing := [program for program in (QEMU, CROSS_COMPILER, "cc") if not shutil.which(program)]:
        packages = "qemu-user, g++-aarch64-linux-gnu and gcc"
        raise ToolError(f"the Arm emulator lacks {missing[0]}; it needs Linux, with Debian's {packages}")
    version = Version(metadata.version("executorch")).base_version
    package = unpacked_wheel(version, "manylinux_2_28_aarch64", progress)
    loader = run_step("finding Arm's C library", [CROSS_COMPILER, "-print-file-name=ld-linux-aarch64.so.1"])
    system = Path(loader.strip()).resolve().parents[1]
    runner = linked_with(package, CROSS_COMPILER)
    return Runner([QEMU, "-cpu", _FEATURES.get(cpu, cpu), "-L", system, "-plugin", _counter(), runner], cpu)


def emulator_for(target: str, pte: FilePath | bytes, notes: list[str], progress: Progress) -> Runner | None:
    """None for a target that is not Arm, and, with a note, if there is no emulator."""
    if target not in CPUS:
        return None
    try:
        if any(name.startswith(LLM_KERNELS) for method in read_pte(pte).methods.values() for name in method.operators):
            raise ToolError("the emulator has no kernels for language models")
        return emulator(CPUS[target], progress)
    except ToolError as error:
        notes.append(f"The file ran on this CPU only, and not on an emulated {target}: {error}.")
        return None


def unpacked_wheel(version: str, platform: str, progress: Progress = no_progress) -> Path:
    """The `executorch` folder of a wheel, which pip downloads once into the user's cache."""
    home = platformdirs.user_cache_path("xnnlower", ensure_exists=True) / f"executorch-{version}-{platform}"
    if not home.exists():
        progress(f"Downloading ExecuTorch {version} for {platform}, once")
        with draft_folder(home.parent) as folder:
            choice = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", f"--platform={platform}"]
            command = [sys.executable, "-m", "pip", "download", *choice, "-d", str(folder), f"executorch=={version}"]
            run_step(f"downloading ExecuTorch {version}", command)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wheel.extractall(Path(folder, "unpacked"))
            if not home.exists():  # Another process may have been quicker.
                Path(folder, "unpacked").replace(home)
    return home / "executorch"


def _counter() -> Path:
    major = int(re.findall(r"\d+(?=\.)", run_step("starting the emulator", [QEMU, "--version"]))[0])
    # QEMU 9 refuses the first version of its interface for plugins, and earlier ones know no other.
    options = ["-O2", "-shared", "-fPIC", f"-DINTERFACE_VERSION={1 if major < 9 else 2}"]
    return compiled(SOURCE.with_name("instruction_counter.c"), "cc", options)
