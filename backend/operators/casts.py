"""Casts, copies and filled tensors."""

import executorch.exir.passes.dim_order_ops_registry  # noqa: F401  (defines the dim_order_ops)
import torch

from xnnlower.backend.builder.elementwise import Operand, as_tensor, convert, truncated
from xnnlower.backend.builder.logic import is_nonzero
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.kinds import BFLOAT, FLOAT, HALF
from xnnlower.backend.ir.layers import is_widening
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.quantization import quantized_weights
from xnnlower.backend.operators.registry import Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of

dim_order_ops = torch.ops.dim_order_ops

# A memory format matters only at the delegate's boundary, which reads it from the tensor.
PLACEMENT = ["dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format", "dim_order"]
CAST = Trait.READS_INTEGERS | Trait.BOOL_RESULT | Trait.ON_INTEGERS
_NARROW_FLOATS = {torch.float16: HALF, torch.bfloat16: BFLOAT}


def cast(x: Tensor, dtype: torch.dtype, source: torch.dtype = torch.float32) -> Tensor:
    """`x` rounded to the values that `dtype` can hold. The partitioner has shown that an integer does not wrap."""
    if dtype == torch.bool:
        return is_nonzero(x)
    if not dtype.is_floating_point:
        return truncated(x) if source.is_floating_point else x
    if dtype not in _NARROW_FLOATS or (is_widening(x.node) and x.node.source.type == _NARROW_FLOATS[dtype]):
        return x
    return convert(convert(x, _NARROW_FLOATS[dtype]), FLOAT)


@lowers(
    aten._to_copy.default,
    dim_order_ops._to_dim_order_copy.default,
    traits=CAST | Trait.BROADCASTS,
    ignored=PLACEMENT,
    takes_constants=lambda call: value_of(call.arguments["x"]).dtype == torch.int8,
)
def to_dtype(x: Tensor, out: Result, dtypes: dict[str, torch.dtype]) -> Tensor:
    if x.is_constant and dtypes["x"] == torch.int8 and out.dtype.is_floating_point:
        # A cast of int8 weights is a dequantization whose scales follow as a multiplication.
        return quantized_weights(x, as_tensor(1), None, (1,) * x.rank)
    return cast(x, out.dtype, dtypes["x"])


@lowers(aten.copy.default, traits=CAST, ignored=["x", "non_blocking"])
def copy(src: Tensor, out: Result, dtypes: dict[str, torch.dtype]) -> Tensor:
    # ATen also accepts a source with extra leading axes of size 1.
    src = src.reshape(src.shape[max(0, src.rank - len(out.shape)) :])
    return cast(src, out.dtype, dtypes["src"]).expand(out.shape)


@lowers(aten.full.default, aten.full_like.default, traits=Trait.MOVES | Trait.LIGHT, ignored=["x", "size", *PLACEMENT])
def full(fill_value: Operand, out: Result) -> Tensor:
    return cast(as_tensor(fill_value), out.dtype).expand(out.shape)


@lowers(
    aten.clone.default,
    aten.alias_copy.default,
    aten.detach_copy.default,
    aten.lift_fresh_copy.default,
    dim_order_ops._clone_dim_order.default,
    traits=Trait.MOVES | Trait.VIEW | Trait.LIGHT,
    ignored=PLACEMENT,
)
def identity(x: Tensor) -> Tensor:
    return x
