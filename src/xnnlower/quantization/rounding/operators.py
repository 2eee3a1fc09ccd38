"""The quantized forms of tensors, layers and table lookups, as functions that torch.export traces."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  (defines the operators below)
import torch
from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine, dequantize_affine, quantize_affine

from xnnlower.quantization.rounding.conditioning import mixed

decomposed = torch.ops.quantized_decomposed
_INT8 = -128, 127, torch.int8
_EPSILON = torch.finfo(torch.float32).eps


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


def to_integers(x: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return decomposed.quantize_per_tensor.default(x, scale, zero_point, *_INT8)


def from_integers(x: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return decomposed.dequantize_per_tensor.default(x, scale, zero_point, *_INT8)


def into_basis(x: torch.Tensor, gains: torch.Tensor, mixer: torch.Tensor | None) -> torch.Tensor:
    return mixed(x * gains, mixer)


def out_of_basis(rows: torch.Tensor, gains: torch.Tensor, mixer: torch.Tensor | None) -> torch.Tensor:
    """Rows of a weight that was stored for inputs in this basis, as they were."""
    return mixed(rows, mixer) * gains


def rounded_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row in 8 bits over its own range. XNNPACK does this inside the product that reads it."""
    parameters = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    integers = decomposed.quantize_per_token(x, *parameters, *_INT8)
    return decomposed.dequantize_per_token(integers, *parameters, *_INT8, torch.float32)


def rounded_whole(x: torch.Tensor) -> torch.Tensor:
    """In 8 bits over the tensor's range. XNNPACK takes that of each image."""
    parameters = decomposed.choose_qparams.tensor(x, -128, 127, _EPSILON, torch.int8)
    integers = decomposed.quantize_per_tensor.tensor(x, *parameters, *_INT8)
    return decomposed.dequantize_per_tensor.tensor(integers, *parameters, *_INT8)


def rounded_tokens(x: torch.Tensor) -> torch.Tensor:
    """`rounded_rows` in torchao's operators, which is how the stock partitioner wants it before weights in groups."""
    block = (*[1] * (x.dim() - 1), x.shape[-1])
    scales, zeros = choose_qparams_affine(
        x, MappingType.ASYMMETRIC, block, torch.int8, -128, 127, _EPSILON, torch.float32, torch.int8
    )
    values = quantize_affine(x, block, scales, zeros, torch.int8, -128, 127)
    return dequantize_affine(values, block, scales, zeros, torch.int8, -128, 127)


def real_channels(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int) -> torch.Tensor:
    """A linear's values that fit in 4 bits are stored so."""
    return decomposed.dequantize_per_channel(values, scales, zeros, axis, *_INT8)


def round_groups(matrix: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """4-bit values, and a scale for each `size` of them."""
    scales, zeros = choose_qparams_affine(
        matrix, MappingType.SYMMETRIC, (1, size), torch.int8, -8, 7, eps=_EPSILON, zero_point_dtype=torch.int8
    )
    # XNNPACK keeps these in bfloat16. Rounding them first lets the values make up for it.
    scales = scales.bfloat16().float().reshape(len(matrix), -1)
    return quantize_affine(matrix, (1, size), scales, zeros.reshape(scales.shape), torch.int8, -8, 7), scales


def real_groups(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return dequantize_affine(values, (1, values.shape[1] // scales.shape[1]), scales, zeros, torch.int8, -8, 7)


def rotated(indices: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """For a table of `count` rows that is stored from its row `first` on, and then from its start."""
    return (indices + (count - first)) % count


def integer_lookup(indices: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return decomposed.embedding_byte(values, scales, None, -128, 127, indices)


def nibble_lookup(indices: torch.Tensor, nibbles: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """It takes the high half of each byte first."""
    return decomposed.embedding_4bit(nibbles, scales, None, -8, 7, indices)


def refined_lookup(
    indices: torch.Tensor,
    nibbles: torch.Tensor,
    scales: torch.Tensor,
    crumbs: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor,
) -> torch.Tensor:
    """The sum of a 4-bit table and of a 2-bit one, which takes the lowest bits of each byte first."""
    return nibble_lookup(indices, nibbles, scales) + decomposed.embedding_2bit(crumbs, steps, zeros, -2, 1, indices)
