"""One delegate call of a method: maps the program's tensors to the graph's arguments and back."""

import math
from collections.abc import Mapping

import numpy as np

from xnnlower.runtime.dtypes import argument_dtype, numpy_dtype
from xnnlower.runtime.errors import InputError
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.memory import Data
from xnnlower.runtime.tensors import constant_array, is_constant
from xnnlower.runtime.thread_pool import ThreadPool
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.program import DelegateCall, Dynamism, Method, Tensor


class DelegateStep:
    def __init__(
        self, call: DelegateCall, method: Method, named_data: Mapping[str, Data], pool: ThreadPool, profile: bool
    ) -> None:
        graph = read_blob(call.delegate.blob)
        # Each is the index of a value of the method, its tensor, and the dtype under which its bytes cross over.
        self._inputs: list[tuple[int, Tensor, np.dtype]] = []
        self._outputs: list[tuple[int, Tensor, np.dtype]] = []
        fixed_inputs = {}
        for position, value_id in sorted((*graph.inputs.items(), *graph.outputs.items())):
            index, tensor = _tensor_argument(call, method, position)
            datatype = graph.values[value_id].datatype
            graph_dtype, program_dtype = argument_dtype(datatype), numpy_dtype(tensor.dtype)
            is_output = position in graph.outputs
            # ExecuTorch reads any int64 output as int32, and widens it.
            crossing_dtype = np.dtype(np.int32) if is_output and program_dtype == np.int64 else program_dtype
            if crossing_dtype.itemsize != graph_dtype.itemsize:
                raise FormatError(
                    f"the delegate takes argument {position} as {datatype.name}, but it is {tensor.dtype}"
                )
            if is_output:
                require(not is_constant(tensor), "a delegate writes to a constant")
                self._outputs.append((index, tensor, crossing_dtype))
            elif is_constant(tensor):
                fixed_inputs[position] = (
                    constant_array(tensor, named_data).transpose(tensor.dim_order).view(graph_dtype)
                )
            else:
                self._inputs.append((index, tensor, graph_dtype))
        self.executor = Executor(graph, named_data, pool, profile, fixed_inputs)
        self.reads = [index for index, _, _ in self._inputs]
        self.writes = [index for index, _, _ in self._outputs]

    def run(self, arrays: dict[int, np.ndarray]) -> None:
        """Read inputs from `arrays`, by value index, and add the outputs to it."""
        # A delegate sees each tensor in memory order, so a channels_last image is NHWC inside it.
        inputs = [arrays[index].transpose(tensor.dim_order).view(dtype) for index, tensor, dtype in self._inputs]
        for (index, tensor, dtype), result in zip(self._outputs, self.executor.run(inputs), strict=True):
            arrays[index] = _in_logical_order(result, tensor).view(dtype).astype(numpy_dtype(tensor.dtype), copy=False)


def _tensor_argument(call: DelegateCall, method: Method, position: int) -> tuple[int, Tensor]:
    require(position < len(call.arguments), f"a delegate needs argument {position}, and gets {len(call.arguments)}")
    index = call.arguments[position]
    tensor = method.values[index]
    if not isinstance(tensor, Tensor):
        raise FormatError(f"a delegate's argument {position} is not a tensor")
    return index, tensor


def _in_logical_order(result: np.ndarray, tensor: Tensor) -> np.ndarray:
    if result.size == 1 and not tensor.sizes:
        return result.reshape(())
    if result.ndim == len(tensor.sizes):
        result = result.transpose([tensor.dim_order.index(axis) for axis in range(result.ndim)])
        within_bounds = tensor.dynamism is Dynamism.UNBOUNDED or result.size <= math.prod(tensor.sizes)
        if result.shape == tensor.sizes or (tensor.dynamism is not Dynamism.STATIC and within_bounds):
            return result
    raise InputError(f"these inputs give an output of {list(result.shape)}, where the file has {list(tensor.sizes)}")
