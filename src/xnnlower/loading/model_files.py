"""Finds the model that a command line names: a .pt2 file, `module:function` or `file.py:function`."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.serialization.pte import describe
from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

_HOW_TO_SAVE = "save the model with torch.export.save, or name a function that builds it, as file.py:function"
# The serialized name of a class that holds inputs or outputs, in the JSON that is nested in the archive's JSON.
_CONTAINER_TYPE = re.compile(r'\\"type\\": \\"([\w.]+)\.(\w+)\\"')


@contextlib.contextmanager
def opened(source: FilePath) -> Iterator[object]:
    """The program in a file, or what a function returns. Inside the block, its folder is importable."""
    name = os.fspath(source)
    location, _, function = name.rpartition(":")
    if os.path.exists(name) or not (location and function.isidentifier()):
        yield _read_pt2(Path(name))
        return
    is_file = location.endswith(".py")
    if is_file and not os.path.isfile(location):
        raise ToolError(f"can't read {location}: No such file or directory")
    folder = str(Path(location).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        with failing_as(f"importing {location} failed"):
            module = _import_file(Path(location)) if is_file else importlib.import_module(location)
        if not hasattr(module, function):
            raise ToolError(f"{location} has no function {function}")
        found = getattr(module, function)
        with failing_as(f"calling {function}() failed"):
            built = found() if callable(found) and not isinstance(found, torch.nn.Module | ExportedProgram) else found
        yield built
    except SystemExit as error:
        raise ToolError(f'{location} exits as it runs; put its script under `if __name__ == "__main__"`') from error
    finally:
        sys.path.remove(folder)


def _import_file(path: Path) -> ModuleType:
    # The prefix keeps a file called torch.py or model.py from replacing a module of that name.
    spec = importlib.util.spec_from_file_location(f"xnnlower_model_{path.stem}", path.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _read_pt2(path: Path) -> ExportedProgram:
    if path.suffix == ".py" and path.is_file():
        raise ToolError(f"name the function that builds the model, as in {path}:build")
    try:
        file = path.open("rb")
    except OSError as error:
        raise ToolError(f"can't read {path}: {error.strerror}") from error
    with file, failing_as(f"{path} can't be loaded"):
        head = file.read(32)
        if not zipfile.is_zipfile(file):
            raise ToolError(f"{path} is {_kind_of_plain_file(head)}")
        with zipfile.ZipFile(file) as archive:
            members = [PurePosixPath(name) for name in archive.namelist()]
            graphs = [member for member in members if member.match("models/*.json")]
            if not graphs:
                raise ToolError(f"{path} is {_kind_of_archive(members)}; {_HOW_TO_SAVE}")
            graph = archive.read(str(graphs[0])).decode()
        _register_containers(graph)
        if "torch.ops.llama." in graph:
            stock_runtime.load_llm_kernels()
        # A program that was quantized before it was saved calls operators that these two define.
        importlib.import_module("torch.ao.quantization.fx._decomposed")
        importlib.import_module("torchao.quantization.quant_primitives")
        file.seek(0)
        return torch.export.load(file)


def _kind_of_plain_file(head: bytes) -> str:
    if head[4:6] == b"ET":
        return "a .pte file, which is lowered already; give the model that it was made from"
    if head.startswith(b"PK"):
        return "an archive that is damaged or cut short"
    if head.startswith(b"\x80") or head[8:10] == b'{"':
        return f"a state dict or a pickle, not an exported program; {_HOW_TO_SAVE}"
    return f"not a .pt2 file: {describe(head)}; {_HOW_TO_SAVE}"


def _kind_of_archive(members: list[PurePosixPath]) -> str:
    names = {member.name for member in members}
    if "constants.pkl" in names:
        return "a TorchScript file, not an exported program"
    if "data.pkl" in names:
        return "a state dict or another file from torch.save, not an exported program"
    if "serialized_exported_program.json" in names:
        return "in the format of torch 2.7 or older"
    return "an archive with no exported program in it"


def _register_containers(graph: str) -> None:
    """Hugging Face's outputs, and classes like them, become known to torch when their modules are imported."""
    for module, name in dict.fromkeys(_CONTAINER_TYPE.findall(graph)):
        if f"{module}.{name}" not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            with failing_as(f"the model takes or returns a {module}.{name}, which can't be imported"):
                importlib.import_module(module)
