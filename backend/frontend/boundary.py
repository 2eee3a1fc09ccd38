"""Tensors that enter and leave a delegate: their types and memory order."""

import torch
from executorch.exir.tensor import dim_order_from_stride
from torch import fx

from xnnlower.backend.builder.elementwise import convert
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import BFLOAT, FLOAT, HALF, Type, Virtual
from xnnlower.backend.ir.sizes import evaluated, shape_of
from xnnlower.backend.operators.quantization import quantized_type, stored_type
from xnnlower.backend.reading.calls import value_of
from xnnlower.serialization.graph import Datatype

# Inside a delegate these are all float32. Integer types stay as they are stored until an operator reads them.
WIDENED = {
    torch.float32: FLOAT,
    torch.float16: HALF,
    torch.bfloat16: BFLOAT,
    torch.bool: quantized_type(torch.uint8),
}
# The runtime widens an int64 output from the int32 that it finds there.
_LEAVING = {**WIDENED, **dict.fromkeys([torch.int32, torch.int64], Type(Datatype.INT32))}


def input_tensor(node: fx.Node, position: int) -> Tensor:
    value = value_of(node)
    shape, groups = nodes.within_rank(shape_of(value)), [[axis] for axis in dim_order(value)]
    stored = Node(Virtual.INPUT, (), tuple(shape[axis] for (axis,) in groups), position, type=_input_type(node))
    tensor = Tensor.restored(stored, groups, shape)
    return convert(tensor, FLOAT) if value.dtype in WIDENED else tensor


def output_node(node: fx.Node, tensor: object) -> Node:
    value = value_of(node)
    if not isinstance(tensor, Tensor) or not (value.dtype in _LEAVING or value.dtype in (torch.int8, torch.uint8)):
        raise Unsupported("its result is read outside the delegate, and cannot leave in that form")
    stored = tensor.stored([[axis] for axis in dim_order(value)])
    if value.dtype in _LEAVING:
        return nodes.convert(stored, _LEAVING[value.dtype])
    return stored if stored.type.quantization else nodes.convert(stored, quantized_type(value.dtype))


def dim_order(value: torch.Tensor) -> list[int]:
    """The runtime hands a tensor over with its sizes in this order. A broadcast one counts as contiguous."""
    if 0 in [stride for stride in value.stride() if isinstance(stride, int)]:
        return list(range(value.dim()))
    # On the symbols themselves, ExecuTorch would rule out zero, or fail to compare them.
    return list(map(int, dim_order_from_stride(tuple(map(_typical, value.stride())))))


def _typical(stride: int | torch.SymInt) -> int:
    """At the example's sizes, with some dozens for each one that is counted."""
    if isinstance(stride, int):
        return stride
    assert stride.node.shape_env is not None
    examples = stride.node.shape_env.backed_var_to_val
    return evaluated(stride, {symbol: examples.get(symbol, 64) for symbol in stride.node.expr.free_symbols})


def _input_type(node: fx.Node) -> Type:
    dtype = value_of(node).dtype
    if dtype in WIDENED:
        return WIDENED[dtype]
    if dtype == torch.int32:
        return Type(Datatype.INT32)
    if dtype not in (torch.int8, torch.uint8):
        raise Unsupported(f"XNNPACK cannot read {dtype}")
    return stored_type(node)
