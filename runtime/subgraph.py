"""Turns a verified graph into an XNNPACK runtime, and decides how long each constant must live."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xnnlower.runtime.define_nodes import define_node
from xnnlower.runtime.library import check, ffi, xnnpack
from xnnlower.runtime.memory import Data, address, as_bytes, borrow_or_copy, look_up, padded_copy
from xnnlower.serialization.blob_schema import EXTERNAL_INPUT, EXTERNAL_OUTPUT, NO_ID
from xnnlower.serialization.graph import (
    Constant,
    Datatype,
    Graph,
    Inline,
    Node,
    Op,
    PerChannel,
    PerGroup,
    PerTensor,
    PerToken,
    Shape,
    Value,
)
from xnnlower.serialization.verify import packed_operands

# Where the C API's numbers differ from the schema's.
_C_DATATYPES = {Datatype.INT32: 11, Datatype.QBINT4: 12}
_INT4_ZERO_POINT = 8
_PROFILING = 0x8
# ExecuTorch multiplies by this before it truncates a scale to bfloat16, which rounds it.
_BF16_ROUNDING = np.float32(1.00389105)


def create_runtime(
    graph: Graph, shapes: Mapping[int, Shape], named_data: Mapping[str, Data], pool: Any, profile: bool
) -> tuple[Any, list[np.ndarray]]:
    """The runtime, and the constants that it reads while it runs. Those it has packed are let go."""
    library = xnnpack()
    handle = ffi.new("void**")
    check(library.xnn_create_subgraph(max((*graph.inputs, *graph.outputs)) + 1, 0, handle), "create a graph")
    with ffi.gc(handle[0], library.xnn_delete_subgraph) as subgraph:
        builder = _Builder(subgraph, graph, shapes, named_data)
        builder.define_graph()
        flags = _PROFILING if profile else 0
        check(library.xnn_create_runtime_v4(subgraph, ffi.NULL, ffi.NULL, pool, flags, handle), "prepare the graph")
    return ffi.gc(handle[0], library.xnn_delete_runtime), builder.kept


class _Builder:
    def __init__(self, subgraph: Any, graph: Graph, shapes: Mapping[int, Shape], named_data: Mapping[str, Data]):
        self.kept: list[np.ndarray] = []
        self._subgraph = subgraph
        self._graph = graph
        self._shapes = shapes
        self._named_data = named_data
        self._ids: dict[int, int] = {}
        self._arrays: dict[tuple[Constant, bool], np.ndarray] = {}  # By constant, and whether it is kept.

    def define_graph(self) -> None:
        graph = self._graph
        arguments = {value_id: (position, EXTERNAL_INPUT) for position, value_id in graph.inputs.items()}
        arguments |= {value_id: (position, EXTERNAL_OUTPUT) for position, value_id in graph.outputs.items()}
        read_at_run_time = set()
        for node in graph.nodes:
            packed = packed_operands(graph, node)
            read_at_run_time |= {value_id for operand, value_id in enumerate(node.inputs) if operand not in packed}
        for value_id, shape in self._shapes.items():
            # XNNPACK's rewrites read these sizes, so it gets the inferred ones and not the file's hints.
            value = replace(graph.values[value_id], dims=shape)
            argument = arguments.get(value_id, (NO_ID, 0))
            self._ids[value_id] = self._define_value(value, argument, keep=value_id in read_at_run_time)
        for index, node in enumerate(graph.nodes):
            self._define_node(node, f"define node {index} ({node.op.name})")

    def _define_node(self, node: Node, action: str) -> None:
        inputs = [self._ids[value_id] for value_id in node.inputs]
        outputs = [self._ids[value_id] for value_id in node.outputs]
        if node.op is Op.FullyConnected and self._graph.values[node.outputs[0]].datatype is Datatype.BF16:
            # XNNPACK's bfloat16 kernels write float32. ExecuTorch adds the same conversion.
            wide = [self._define_value(Value(Datatype.FP32, self._shapes[node.outputs[0]]))]
            check(define_node(self._subgraph, node, inputs, wide), action)
            node, inputs = Node(Op.Convert, (), ()), wide
        check(define_node(self._subgraph, node, inputs, outputs), action)

    def _define_value(self, value: Value, argument: tuple[int, int] = (NO_ID, 0), keep: bool = False) -> int:
        library = xnnpack()
        defined = ffi.new("uint32_t*")
        head = (self._subgraph, _C_DATATYPES.get(value.datatype, value.datatype))
        rank = len(value.dims)
        data = ffi.NULL if value.constant is None else self._pointer(value.constant, keep)
        tail = (value.dims, data, *argument, defined)
        match value.quantization:
            case None:
                status = library.xnn_define_tensor_value(*head, rank, *tail)
            case PerTensor(scale, zero_point):
                status = library.xnn_define_quantized_tensor_value(*head, zero_point, scale, rank, *tail)
            case PerToken(num_nonbatch_dims):
                status = library.xnn_define_dynamically_quantized_tensor_value(
                    *head, rank, num_nonbatch_dims, value.dims, *argument, defined
                )
            case PerChannel(_, channel_dim) as quantization:
                zero_point = _INT4_ZERO_POINT if value.datatype is Datatype.QCINT4 else 0
                scales = self._pointer(_scales(quantization), keep)
                status = library.xnn_define_channelwise_quantized_tensor_value_v2(
                    *head, zero_point, scales, rank, channel_dim, *tail
                )
            case PerGroup(_, channel_dim, group_size) as quantization:
                scales = self._pointer(_scales(quantization), keep)
                status = library.xnn_define_blockwise_quantized_tensor_value(
                    *head, _INT4_ZERO_POINT, scales, rank, channel_dim, group_size, *tail
                )
        check(status, f"define a {value.datatype.name} value of {list(value.dims)}")
        return defined[0]

    def _pointer(self, constant: Constant, keep: bool) -> Any:
        if (constant, keep) not in self._arrays:
            if isinstance(constant, Inline):
                data: Data = constant.data
            else:
                data = look_up(self._named_data, constant.key, constant.size)
            array = padded_copy(as_bytes(data)) if keep else borrow_or_copy(data)
            self._arrays[constant, keep] = array
            if keep:
                self.kept.append(array)
        return ffi.cast("void*", address(self._arrays[constant, keep]))


def _scales(quantization: PerChannel | PerGroup) -> Constant:
    if not isinstance(quantization.scales, tuple):
        return quantization.scales
    scales = np.array(quantization.scales, np.float32)
    if isinstance(quantization, PerGroup):
        return Inline(((scales * _BF16_ROUNDING).view(np.uint32) >> 16).astype(np.uint16).tobytes())
    return Inline(scales.tobytes())
