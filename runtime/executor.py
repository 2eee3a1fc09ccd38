"""Runs one delegate's graph."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from xnnlower.runtime.dtypes import argument_dtype
from xnnlower.runtime.errors import InputError
from xnnlower.runtime.library import check, ffi, xnnpack
from xnnlower.runtime.memory import Buffer, Data, address, padded_copy
from xnnlower.runtime.plausibility import check_plausible
from xnnlower.runtime.subgraph import create_runtime
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.graph import MAX_RANK, Graph, Inline, Shape, Value
from xnnlower.serialization.shapes import fits_element_limit, infer_shapes
from xnnlower.serialization.verify import verify

_REMEMBERED_SHAPES = 256
_OPERATOR_NAMES, _OPERATOR_MICROSECONDS = 1, 2


class Executor(contextlib.AbstractContextManager):
    """A graph that is ready to run on numpy arrays. Calls from several threads take turns.

    `fixed_inputs` gives, by argument position, inputs that never change. They are copied once, and left out of `run`.
    """

    def __init__(
        self,
        graph: Graph,
        named_data: Mapping[str, Data],
        threads: int | ThreadPool = 1,
        profile: bool = False,
        fixed_inputs: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        verify(graph)
        shapes = infer_shapes(graph)
        check_plausible(graph, shapes)
        self.graph = _without_weights(graph)
        self._dtypes = {
            position: argument_dtype(graph.values[value_id].datatype)
            for position, value_id in (*graph.inputs.items(), *graph.outputs.items())
        }
        # XNNPACK works on arrays of our own, which are padded for it and keep their addresses between calls.
        self._arrays = {position: padded_copy(array) for position, array in (fixed_inputs or {}).items()}
        for position, array in self._arrays.items():
            self._check_dtype(position, array)
        self._inputs = sorted(graph.inputs.keys() - self._arrays.keys())
        self._outputs = sorted(graph.outputs)
        self._buffers = {position: Buffer() for position in (*self._inputs, *self._outputs)}
        self._current_shapes: tuple[Shape, ...] | None = None
        self._output_shapes: dict[tuple[Shape, ...], list[Shape]] = {}
        self._lock = threading.RLock()
        self._library = xnnpack()
        self._pool = threads if isinstance(threads, ThreadPool) else ThreadPool(threads)
        self._owns_pool = self._pool is not threads
        self._runtime, self._constants = create_runtime(graph, shapes, named_data, self._pool.handle, profile)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Inputs and outputs are in order of argument position. The outputs are new arrays."""
        if len(inputs) != len(self._inputs):
            raise InputError(f"the graph takes {len(self._inputs)} inputs, and got {len(inputs)}")
        shapes = tuple(array.shape for array in inputs)
        with self._lock:
            self._check_open()
            if shapes != self._current_shapes:
                self._resize(shapes)
            for position, array in zip(self._inputs, inputs, strict=True):
                self._check_dtype(position, array)
                self._arrays[position][...] = array
            check(self._library.xnn_invoke_runtime(self._runtime), "run the graph")
            return [self._arrays[position].copy() for position in self._outputs]

    def value_shapes(self) -> dict[int, Shape]:
        """The shape of every value in the latest run."""
        with self._lock:
            self._check_open()
            return infer_shapes(self.graph, {position: self._arrays[position].shape for position in self.graph.inputs})

    def operator_timings(self) -> list[tuple[str, float]]:
        """The name and milliseconds of each XNNPACK operator in the latest run. Needs `profile=True`."""
        with self._lock:
            self._check_open()
            names = self._profiling_info(_OPERATOR_NAMES).decode().split("\0")[:-1]
            microseconds = np.frombuffer(self._profiling_info(_OPERATOR_MICROSECONDS), np.uint64)
        return list(zip(names, (microseconds / 1000).tolist(), strict=True))

    def close(self) -> None:
        """Free the packed weights, the working memory and the threads. Waits for a running call."""
        with self._lock:
            if self._runtime is not None:
                ffi.release(self._runtime)
                self._runtime, self._constants, self._arrays, self._buffers = None, [], {}, {}
                if self._owns_pool:
                    self._pool.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._runtime is None:
            raise ValueError("the model is closed")

    def _check_dtype(self, position: int, array: np.ndarray) -> None:
        expected = self._dtypes[position]
        if array.dtype != expected and (array.dtype, expected) != (np.bool_, np.uint8):
            raise InputError(f"input {position} must be {expected}, not {array.dtype}")

    def _resize(self, shapes: tuple[Shape, ...]) -> None:
        by_position = {
            position: self._arrays[position].shape for position in self._arrays.keys() - self._buffers.keys()
        }
        by_position.update(zip(self._inputs, shapes, strict=True))
        if shapes not in self._output_shapes:
            if len(self._output_shapes) == _REMEMBERED_SHAPES:
                self._output_shapes.clear()
            self._output_shapes[shapes] = self._infer_outputs(by_position)
        output_shapes = self._output_shapes[shapes]
        self._current_shapes = None
        for position, shape in zip((*self._inputs, *self._outputs), (*shapes, *output_shapes), strict=True):
            self._arrays[position] = self._buffers[position].array(shape, self._dtypes[position])
        try:
            self._reshape_runtime(by_position)
        except (FormatError, MemoryError):
            # A failed reshape leaves XNNPACK believing in memory that it never allocated, so it can't be used again.
            self.close()
            raise
        self._current_shapes = shapes

    def _infer_outputs(self, input_shapes: Mapping[int, Shape]) -> list[Shape]:
        """XNNPACK checks few shapes itself, and reads out of bounds when they don't fit."""
        for position, shape in input_shapes.items():
            declared = self.graph.values[self.graph.inputs[position]].dims
            if len(shape) != len(declared) and {shape, declared} != {(), (1,)}:
                raise InputError(f"input {position} must have rank {len(declared)}, and has the shape {list(shape)}")
            if not fits_element_limit(shape):
                raise InputError(f"input {position} is too large: {list(shape)}")
        try:
            shapes = infer_shapes(self.graph, input_shapes)
        except FormatError as error:
            raise InputError(f"the input shapes don't fit the model: {error}") from None
        return [shapes[self.graph.outputs[position]] for position in self._outputs]

    def _reshape_runtime(self, input_shapes: Mapping[int, Shape]) -> None:
        library, runtime = self._library, self._runtime
        for position, shape in input_shapes.items():
            check(library.xnn_reshape_external_value(runtime, position, len(shape), shape), f"resize input {position}")
        check(library.xnn_reshape_runtime(runtime), "size the graph for these inputs")
        rank, dims = ffi.new("size_t*"), ffi.new("size_t[]", MAX_RANK)
        for position in self._outputs:
            check(library.xnn_get_external_value_shape(runtime, position, rank, dims), f"size output {position}")
            found, expected = list(dims[0 : rank[0]]), list(self._arrays[position].shape)
            require(found == expected, f"XNNPACK makes output {position} {found}, and it should be {expected}")
        externals = [(position, ffi.cast("void*", address(array))) for position, array in self._arrays.items()]
        check(library.xnn_setup_runtime_v2(runtime, len(externals), externals), "bind the inputs and outputs")

    def _profiling_info(self, what: int) -> bytes:
        size = ffi.new("size_t*")
        # Given no room, the call fails and reports how much it needs.
        self._library.xnn_get_runtime_profiling_info(self._runtime, what, 0, ffi.NULL, size)
        buffer = ffi.new("char[]", size[0])
        check(self._library.xnn_get_runtime_profiling_info(self._runtime, what, size[0], buffer, size), "profile")
        return bytes(ffi.buffer(buffer))


def _without_weights(graph: Graph) -> Graph:
    """The graph's structure, for shape inference and profiles, without the bytes that XNNPACK has packed."""
    values = {
        value_id: value if value.constant is None else Value(value.datatype, value.dims, Inline(b""))
        for value_id, value in graph.values.items()
    }
    return replace(graph, values=values)
