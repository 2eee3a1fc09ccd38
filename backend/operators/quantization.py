"""Quantize and dequantize operators.

They become Convert nodes around float operators. The narrowing pass then runs in int8 whatever has a kernel for it.
"""

import dataclasses
import math
from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  (defines the operators below)
import torch
import torchao.quantization.quant_primitives  # noqa: F401
from torch import fx

from xnnlower.backend.builder.elementwise import add, as_tensor, clamp, convert, scaled, unary
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Type, Virtual
from xnnlower.backend.ir.layers import is_widening
from xnnlower.backend.ir.sizes import Shape, Size, product
from xnnlower.backend.operators.registry import Trait, lowers
from xnnlower.backend.reading.calls import arguments_of, target_of, value_of
from xnnlower.serialization.graph import Datatype, Op, PerTensor

decomposed = torch.ops.quantized_decomposed
torchao_ops = torch.ops.torchao

FOLLOWS_READER = Trait.QUANTIZATION | Trait.LIGHT
_DATATYPES = {torch.int8: Datatype.QINT8, torch.uint8: Datatype.QUINT8}
_RANGE_AND_TYPES = ["quant_min", "quant_max", "dtype", "input_dtype", "out_dtype", "output_dtype"]


@dataclasses.dataclass(frozen=True)
class ChosenAtRunTime:
    """Stands for a dynamic scale, zero point or quantized tensor. XNNPACK computes all three inside one node."""

    x: Tensor


def quantized_type(dtype: torch.dtype, scale: float = 1.0, zero_point: int = 0) -> Type:
    if dtype not in _DATATYPES:
        raise Unsupported(f"XNNPACK has no {dtype} activations", "Quantize activations to int8 or uint8.")
    scale = torch.tensor(scale, dtype=torch.float32).item()
    if not (2**-126 <= scale < 2**126 and torch.iinfo(dtype).min <= zero_point <= torch.iinfo(dtype).max):
        raise Unsupported(f"scale {scale} with zero point {zero_point} is out of range")
    return Type(_DATATYPES[dtype], PerTensor(scale, zero_point))


def stored_type(node: fx.Node) -> Type:
    """The type of 8-bit integers that enter a delegate. With their reader's parameters, they need no conversion."""
    readers = (reader for reader in node.users if target_of(reader) is decomposed.dequantize_per_tensor.default)
    arguments: dict[str, Any] = next(map(arguments_of, readers), {"scale": 1.0, "zero_point": 0})
    return quantized_type(value_of(node).dtype, arguments["scale"], arguments["zero_point"])


def real_values(x: Tensor, scale: float = 1.0, zero_point: int = 0) -> Tensor:
    """Stored integers as floats, read with these parameters, whichever they were written with."""
    own = x.node.type.quantization
    own = own if isinstance(own, PerTensor) else PerTensor(1.0, 0)
    x = convert(x, FLOAT)
    x = x if math.isclose(scale, own.scale, rel_tol=1e-7) else scaled(x, scale / own.scale)
    return x if zero_point == own.zero_point else add(x, (own.zero_point - zero_point) * scale)


def integer_values(x: Tensor) -> Tensor:
    """Stored integers as the whole numbers that they are. Undoing a scale is not exact."""
    values = real_values(x)
    return values if is_widening(values.node) else unary(Op.Floor, add(values, 0.5))


@lowers(decomposed.quantize_per_tensor.default, traits=Trait.QUANTIZATION, limits="to int8 or uint8")
def quantize(x: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: torch.dtype) -> Tensor:
    type = quantized_type(dtype, scale, zero_point)
    if (quant_min, quant_max) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        x = clamp(x, (quant_min - zero_point) * scale, (quant_max - zero_point) * scale)
    return convert(x, type)


@lowers(decomposed.dequantize_per_tensor.default, traits=FOLLOWS_READER, ignored=_RANGE_AND_TYPES)
def dequantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    if x.is_constant:
        return quantized_weights(x, as_tensor(scale), as_tensor(zero_point), (1,) * x.rank)
    return real_values(x, scale, zero_point)


def quantized_weights(x: Tensor, scales: Tensor, zero_points: Tensor | None, blocks: Shape) -> Tensor:
    """`blocks` is how many scales there are along each axis."""
    if not all(isinstance(part, Tensor) and part.is_constant for part in (x, scales, zero_points or scales)):
        raise Unsupported("only weights can have scales per channel, per group or in a tensor", "Quantize per tensor.")
    parts = x, scales.reshape(blocks), zero_points.reshape(blocks) if zero_points else as_tensor(0).expand(blocks)
    return Tensor.of(Node(Virtual.DEQUANTIZE, tuple(part.contiguous() for part in parts), x.shape))


@lowers(decomposed.dequantize_per_channel.default, traits=FOLLOWS_READER, ignored=_RANGE_AND_TYPES, limits="of weights")
def dequantize_channels(x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int) -> Tensor:
    blocks = tuple(size if i == axis % x.rank else 1 for i, size in enumerate(x.shape))
    return quantized_weights(x, scales, zero_points, blocks)


@lowers(
    decomposed.dequantize_per_channel_group.default,
    traits=FOLLOWS_READER,
    ignored=["group_size", *_RANGE_AND_TYPES],
    limits="of weights",
)
def dequantize_groups(x: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    return quantized_weights(x, scales, zero_points, (x.shape[0], product(scales.shape) // x.shape[0]))


@lowers(
    decomposed.choose_qparams.tensor,
    decomposed.choose_qparams_symmetric.tensor,
    decomposed.choose_qparams_per_token_asymmetric.default,
    torchao_ops.choose_qparams_affine.default,
    traits=FOLLOWS_READER,
    ignored=[
        "eps",
        "dtype",
        "mapping_type",
        "block_size",
        "target_dtype",
        "scale_dtype",
        "zero_point_dtype",
        "keepdim",
    ],
    limits="to 8 bits, with the results read only by the quantize and dequantize that follow",
)
def choose_parameters(x: Tensor, quant_min: int | None = None, quant_max: int | None = None) -> list[ChosenAtRunTime]:
    if quant_min is not None and quant_max is not None and quant_max - quant_min < 254:
        raise Unsupported("XNNPACK quantizes at run time only to the full 8 bits")
    return [ChosenAtRunTime(x)] * 2


@lowers(
    decomposed.quantize_per_tensor.tensor,
    decomposed.quantize_per_token.default,
    torchao_ops.quantize_affine.default,
    traits=FOLLOWS_READER,
    ignored=["zero_point", "zero_points", "block_size", *_RANGE_AND_TYPES],
    limits="with parameters chosen at run time from the same tensor",
)
def quantize_dynamically(x: Tensor, scale: object = None, scales: object = None) -> ChosenAtRunTime:
    chosen = scale or scales
    if not (isinstance(chosen, ChosenAtRunTime) and chosen.x is x):
        raise Unsupported("its scale is a tensor that was not chosen from its input")
    return chosen


@lowers(
    decomposed.dequantize_per_tensor.tensor,
    decomposed.dequantize_per_token.default,
    torchao_ops.dequantize_affine.default,
    traits=FOLLOWS_READER,
    ignored=["zero_points", "scales", *_RANGE_AND_TYPES],
    dynamic_sizes=["block_size"],
    limits="of weights, or of activations quantized at run time",
)
def dequantize_blocks(
    x: Tensor | ChosenAtRunTime,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    block_size: list[Size] | None = None,
) -> Tensor:
    if isinstance(x, ChosenAtRunTime):
        return unary(Virtual.DYNAMIC_QUANTIZE, x.x)
    if scale is None:
        raise Unsupported("its scales were not chosen inside the delegate")
    blocks = tuple(size // block for size, block in zip(x.shape, block_size or x.shape, strict=True))
    return quantized_weights(x, scale, zero_point, blocks)
