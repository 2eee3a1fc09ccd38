"""Reads the times and tensors in ETDump, the trace that ExecuTorch's runtime writes."""

import collections
from dataclasses import dataclass
from typing import NamedTuple

from xnnlower.serialization.flatbuffer import BYTE, INT, LONG, ULONG, String, Table, Vector, decode
from xnnlower.serialization.pte_schema import DTYPES

_TENSOR = Table("Tensor", {"scalar_type": BYTE, "sizes": Vector(LONG), "strides": Vector(LONG), "offset": LONG})
_DEBUG_EVENT = Table(
    "DebugEvent",
    {"chain_index": None, "instruction_id": INT, "debug_entry": Table("Value", {"val": None, "tensor": _TENSOR})},
)
_SKIPPED = dict.fromkeys(("delegate_debug_id_int", "delegate_debug_id_str", "delegate_debug_metadata"))
_PROFILE_EVENT = Table(
    "ProfileEvent",
    {"name": String(), "chain_index": None, "instruction_id": INT, **_SKIPPED, "start_time": ULONG, "end_time": ULONG},
)
_EVENT = Table("Event", {"profile_event": _PROFILE_EVENT, "allocation_event": None, "debug_event": _DEBUG_EVENT})
_RUN = Table("RunData", {"name": None, "bundled_input_index": None, "allocators": None, "events": Vector(_EVENT)})
_DUMP = Table("ETDump", {"version": None, "run_data": Vector(_RUN)})
_CALLS = ("OPERATOR_CALL", "DELEGATE_CALL")
_SIZE_PREFIX = 4


class Logged(NamedTuple):
    """A tensor in the buffer that goes with a trace."""

    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Run:
    """Both by the position of an instruction."""

    nanoseconds: dict[int, int]
    tensors: dict[int, list[Logged]]


def read_etdump(data: bytes) -> list[Run]:
    """One for each load or execution of a method."""
    runs = []
    for record in decode(_DUMP, memoryview(data)[_SIZE_PREFIX:])["run_data"]:
        run = Run(collections.defaultdict(int), collections.defaultdict(list))
        pending: list[Logged] = []
        for event in record["events"]:
            timed, logged = event["profile_event"], event["debug_event"]
            if logged and (tensor := logged["debug_entry"]["tensor"]):
                dtype = DTYPES[tensor["scalar_type"]][0]
                pending.append(Logged(dtype, tensor["sizes"], tensor["strides"], tensor["offset"]))
            elif timed and timed["name"] in _CALLS:
                # A call's event is written as it ends, after the tensors that it logged.
                run.nanoseconds[timed["instruction_id"]] += timed["end_time"] - timed["start_time"]
                run.tensors[timed["instruction_id"]], pending = pending, []
        runs.append(run)
    return runs
