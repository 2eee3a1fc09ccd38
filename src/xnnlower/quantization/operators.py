"""The quantized forms of a linear and of a table lookup, as functions that torch.export traces."""

from __future__ import annotations

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401  (defines the operators below)
import torch
from torch.nn import functional

from xnnlower.quantization.conditioning import mixed

decomposed = torch.ops.quantized_decomposed
_INT8 = -128, 127, torch.int8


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


def integer_linear(
    x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Values that fit in 4 bits are stored so."""
    return functional.linear(x, decomposed.dequantize_per_channel(values, scales, None, 0, *_INT8), bias)


def integer_lookup(indices: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return decomposed.embedding_byte(values, scales, None, -128, 127, indices)


def refined_lookup(
    indices: torch.Tensor,
    nibbles: torch.Tensor,
    scales: torch.Tensor,
    crumbs: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor,
) -> torch.Tensor:
    """The sum of a 4-bit table and of a 2-bit one.

    The first takes the high half of each byte first, and the second the lowest bits.
    """
    coarse = decomposed.embedding_4bit(nibbles, scales, None, -8, 7, indices)
    return coarse + decomposed.embedding_2bit(crumbs, steps, zeros, -2, 1, indices)
