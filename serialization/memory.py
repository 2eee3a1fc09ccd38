"""The memory that a file takes while it runs, by XNNPACK's rules for sharing it."""

import collections
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xnnlower.serialization import graph as wire
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import BINARY, UNARY, Datatype, Graph, Op, Shape
from xnnlower.serialization.program import XNNPACK_BACKEND, DelegateCall, Method, Program, Tensor
from xnnlower.serialization.pte import xnnpack_graphs
from xnnlower.serialization.requirements import byte_size
from xnnlower.serialization.shapes import infer_shapes

_POINTER = 8
_ELEMENT_BYTES = {Datatype.FP32: 4, Datatype.INT32: 4, Datatype.FP16: 2, Datatype.BF16: 2}
_IN_PLACE = {*UNARY, *BINARY, Op.Copy, Op.Softmax, Op.StaticReshape}


@dataclass(frozen=True)
class Memory:
    """In bytes, at the largest sizes, for the method that takes most. The runtime's own code is not counted."""

    weights: int
    activations: int  # Inputs, outputs, state, the values between nodes, and the kernels' tables of pointers.

    @property
    def total(self) -> int:
        return self.weights + self.activations


class Use(NamedTuple):
    """What one node does with memory. `node` needs an `op`, `params` and `flags`."""

    node: Any
    reads: Sequence[Hashable]
    writes: Hashable
    shape: Shape
    datatype: Datatype


def value_bytes(shape: Shape, datatype: Datatype) -> int:
    return math.prod(shape) * _ELEMENT_BYTES.get(datatype, 1)


def table_bytes(node: Any, shape: Shape) -> int:
    """A kernel that slides over an image finds each pixel through a pointer. All images of a batch share those."""
    window, pixels = node.params, math.prod(shape[1:3])
    if node.op is Op.StaticResizeBilinear2D:
        return 5 * _POINTER * pixels
    if node.op is Op.ConvTranspose2d:
        return _POINTER * pixels * math.ceil(window.taps / (window.stride_height * window.stride_width))
    if node.op is Op.Conv2d:
        is_linear = window.taps == window.stride_height == window.stride_width == 1 and not window.has_padding
        return 0 if is_linear else _POINTER * pixels * window.taps
    if isinstance(window, wire.Window):  # Neighbouring windows share the columns that they overlap in.
        columns = window.kernel_width if window.dilation_width > 1 else min(window.stride_width, window.kernel_width)
        return _POINTER * pixels * window.kernel_height * columns
    return 0


def pressures(uses: Sequence[Use], external: Collection[Hashable]) -> list[int]:
    """The bytes of the delegate's workspace that are in use while each node runs."""
    sizes = {use.writes: value_bytes(use.shape, use.datatype) for use in uses if use.writes not in external}
    readers = collections.Counter(value for use in uses for value in use.reads)
    alone = {value for value in sizes if readers[value] == 1}
    live, results = 0, []
    for use in uses:
        size = sizes.get(use.writes, 0)
        may_overwrite = use.node.op in _IN_PLACE and use.writes in alone
        overwrites = may_overwrite and any(value in alone and sizes[value] == size for value in use.reads)
        table = table_bytes(use.node, use.shape) if use.node.flags & wire.TRANSIENT_TABLE else 0
        results.append(live + table + (0 if overwrites else size))
        readers.subtract(use.reads)
        live += size - sum(sizes.get(value, 0) for value in set(use.reads) if not readers[value])
    return results


def kept_tables(uses: Iterable[Use]) -> int:
    return sum(table_bytes(use.node, use.shape) for use in uses if not use.node.flags & wire.TRANSIENT_TABLE)


def memory_of(program: Program) -> Memory:
    return max(map(_of_method, program.methods.values()), key=lambda memory: memory.total, default=Memory(0, 0))


def _of_method(method: Method) -> Memory:
    calls = [call for call in method.delegate_calls if call.delegate.backend == XNNPACK_BACKEND]
    graphs = xnnpack_graphs(method)
    uses = [_uses(graph, call, method) for graph, call in zip(graphs, calls, strict=True)]
    # Phones' builds give all delegates one workspace.
    workspace = max(
        itertools.chain([0], *(pressures(x, {*y.outputs.values()}) for x, y in zip(uses, graphs, strict=True)))
    )
    stored = [part for graph in graphs for value in graph.values.values() for part in value.stored]
    weights = sum({part.key if isinstance(part, wire.Named) else id(part): part.size for part in stored}.values())
    tensors = (value for value in method.used_values if isinstance(value, Tensor))
    weights += sum(byte_size(tensor) for tensor in tensors if tensor.data is not None or tensor.external_key)
    return Memory(weights, method.planned_bytes + workspace + sum(map(kept_tables, uses)))


def _uses(graph: Graph, call: DelegateCall, method: Method) -> list[Use]:
    arguments = enumerate(method.values[index] for index in call.arguments)
    bounds = {place: [x.sizes[axis] for axis in x.dim_order] for place, x in arguments if isinstance(x, Tensor)}
    try:
        shapes = infer_shapes(graph, bounds)
    except (FormatError, KeyError):  # The bounds of several inputs need not fit each other.
        shapes = {number: value.dims for number, value in graph.values.items()}
    results = ((node, node.outputs[0]) for node in graph.nodes)
    return [Use(node, node.inputs, x, shapes[x], graph.values[x].datatype) for node, x in results]
