"""All that lowering assumes of ExecuTorch's insides. An assumption that stops holding raises."""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType

from executorch.exir._serialize._named_data_store import NamedDataStore, NamedDataStoreOutput
from executorch.exir.backend.backend_api import MethodProgramsPartitionerSpec
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.backend.utils import is_same_node
from executorch.exir.passes.legalize_portable_dim_order_pass import LegalizePortableDimOrderPass
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram

# After partitioning, these get a contiguous copy of a channels_last operand.
MADE_CONTIGUOUS = LegalizePortableDimOrderPass._target_ops
_ALIGNMENT = 16


class BrokenAssumption(RuntimeError):
    def __init__(self, assumption: str) -> None:
        super().__init__(f"xnnlower assumes that ExecuTorch {assumption}, and the installed one does not")


class BackendId(str):
    """Spelled as the id that the stock runtime knows, but equal to our class's name.

    ExecuTorch finds a backend by comparing its id with class names, and writes the same id into the file. A second
    class called XnnpackBackend would collide with the stock one, which loads whenever its quantizer does.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackendId) or other == "XnnlowerBackend"

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash("XnnlowerBackend")


BACKEND_ID = BackendId("XnnpackBackend")


def named_data(entries: Mapping[str, tuple[bytes, str | None]]) -> NamedDataStoreOutput:
    """From each key's bytes and external tag."""
    store = NamedDataStore()
    for key, (data, external_tag) in entries.items():
        store.add_named_data(key, data, _ALIGNMENT, external_tag)
    return store.get_named_data_store_output()


def check_labels(graph: fx.Graph, key: str) -> None:
    """What the partitioner left in the meta of a delegate's nodes, and of their inputs, must reach the backend."""
    if any(key not in node.meta for node in graph.nodes if node.op != "output" and node.users):
        raise BrokenAssumption("keeps each node's meta as it cuts a partition out")


def partitioning() -> MethodProgramsPartitionerSpec | None:
    """The same object for all methods that one call of `to_backend` partitions."""
    held = (value for frame in _callers() for value in frame.f_locals.values())
    return next((value for value in held if isinstance(value, MethodProgramsPartitionerSpec)), None)


def methods_being_lowered() -> list[ExportedProgram]:
    """ExecuTorch shows a partitioner one method at a time, but its callers hold them all.

    There are none for a program that was passed on its own.
    """
    if spec := partitioning():
        return list(spec.method_to_edge_program.values())
    callers = list(_callers())
    for frame in callers:
        if isinstance(programs := frame.f_locals.get("aten_programs"), Mapping):
            return list(programs.values())
    if callers and inspect.getargvalues(callers[0]).args != ["edge_program", "partitioner_instance"]:
        raise BrokenAssumption("holds all methods while it calls a partitioner, which shows the state that they share")
    return []


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("executorch.exir.") and module != Partitioner.__module__:
            yield frame
        frame = frame.f_back


def release(program: ExportedProgram) -> None:
    """Two caches would keep a program that has been lowered, with all of its weights, for as long as the process."""
    is_same_node.cache_clear()
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    if mode and mode.shape_env:
        mode.shape_env.fake_tensor_cache.clear()
