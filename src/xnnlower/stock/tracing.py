"""The time of each instruction on ExecuTorch's runtime, and what reaches each delegate. It runs in a StockProcess."""

import collections
import dataclasses
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xnnlower.runtime.dtypes import numpy_dtype
from xnnlower.serialization.etdump import Logged, Run, read_etdump
from xnnlower.serialization.program import KernelCall, Method, Tensor
from xnnlower.serialization.pte import read_pte

_MOST_BYTES = 2**31
_PADDING = 64  # The runtime aligns each tensor that it logs.


@dataclasses.dataclass(frozen=True)
class Step:
    milliseconds: float  # The median over the runs. An instruction in a loop has the sum of its turns.
    tensors: list[np.ndarray]  # A delegate's tensor arguments, or an operator's results.


def trace(path: str, data: str | None, name: str, arguments: list[Any], runs: int) -> dict[int, Step]:
    """By the position of each instruction that ran."""
    # These import torch, which only the child needs.
    from xnnlower.stock import runtime as stock_runtime
    from xnnlower.stock.worker import as_inputs

    method = read_pte(path).methods[name]
    inputs = as_inputs(method, arguments)
    with tempfile.TemporaryDirectory(prefix="xnnlower-") as folder:
        events, values = Path(folder, "events"), Path(folder, "values")

        def dump(calls: int, room: int) -> list[Run]:
            program = stock_runtime.load_program(path, data, enable_etdump=True, debug_buffer_size=room)
            loaded = program.load_method(name)
            for _ in range(calls):
                loaded(inputs)
            program.write_etdump_result_to_file(str(events), str(values))
            return read_etdump(events.read_bytes())

        # Logging the tensors takes time, so that is a run apart.
        logged = dump(1, _room_for_tensors(method))[-1].tensors
        tensors = {position: [_array(tensor, values) for tensor in each] for position, each in logged.items()}
        samples = collections.defaultdict(list)
        for run in dump(1 + runs, 0)[-runs:]:
            for position, nanoseconds in run.nanoseconds.items():
                samples[position].append(nanoseconds / 1e6)
    return {position: Step(statistics.median(times), tensors.get(position, [])) for position, times in samples.items()}


def _array(tensor: Logged, buffer: Path) -> np.ndarray:
    if 0 in tensor.sizes:  # The runtime logs no place for it.
        return np.empty(tensor.sizes, numpy_dtype(tensor.dtype))
    flat = np.fromfile(buffer, numpy_dtype(tensor.dtype), math.prod(tensor.sizes), offset=tensor.offset)
    return np.ndarray(tensor.sizes, flat.dtype, flat, strides=[step * flat.itemsize for step in tensor.strides])


def _room_for_tensors(method: Method) -> int:
    def room(indices: Sequence[int]) -> int:
        tensors = (value for index in indices if isinstance(value := method.values[index], Tensor))
        return sum(math.prod(x.sizes) * numpy_dtype(x.dtype).itemsize + _PADDING for x in tensors)

    calls = zip(method.instructions, _most_turns(method), strict=True)
    return min(room(method.outputs) + sum(turns * room(call.arguments) for call, turns in calls), _MOST_BYTES)


def _most_turns(method: Method) -> list[int]:
    """Of each instruction. A loop starts by counting its rows, and ends by comparing its counter with that."""
    turns, starts = [1] * len(method.instructions), {}
    for position, call in enumerate(method.instructions):
        name = call.operator if isinstance(call, KernelCall) else ""
        if name == "aten::sym_size.int" and isinstance(rows := method.values[call.arguments[0]], Tensor):
            starts[call.arguments[-1]] = position, rows.sizes[0]
        elif name == "executorch_prim::eq.Scalar" and call.arguments[1] in starts:
            start, count = starts[call.arguments[1]]
            turns[start:position] = [count * each for each in turns[start:position]]
    return turns
