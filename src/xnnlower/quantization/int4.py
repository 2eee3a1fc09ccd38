"""4-bit linear weights with activations quantized per token, as torchao's 8da4w recipe has them.

torchao's own `quantize_` swaps the weights of nn.Linear modules, and an exported program has none left.
"""

from __future__ import annotations

import torch
from torch import fx
from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine, dequantize_affine, quantize_affine

from xnnlower.quantization.linears import add_buffer, stored_matrix

_GROUP_SIZE = 32
_RANGE = -8, 7
_EPSILON = torch.finfo(torch.float32).eps


def quantize_to_int4(module: fx.GraphModule) -> None:
    graph = module.graph
    dequantized: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        source, weight = node.args[:2]
        if (matrix := stored_matrix(module, weight)) is None:
            continue
        with graph.inserting_before(node):
            if weight not in dequantized:
                dequantized[weight] = _add_int4_weight(module, matrix, node.name)
            rounded = graph.call_function(_rounded_per_token, (source,))
        rounded.meta.update({key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta})
        node.args = (rounded, dequantized[weight], *node.args[2:])


def _add_int4_weight(module: fx.GraphModule, matrix: torch.Tensor, name: str) -> fx.Node:
    width = matrix.shape[1]
    block = (1, _GROUP_SIZE if width % _GROUP_SIZE == 0 else width)
    scales, zeros = choose_qparams_affine(
        matrix, MappingType.SYMMETRIC, block, torch.int8, *_RANGE, eps=_EPSILON, zero_point_dtype=torch.int8
    )
    # XNNPACK keeps these in bfloat16. Rounding them first lets the values make up for it.
    scales = scales.bfloat16().float().reshape(len(matrix), -1)
    zeros = zeros.reshape(scales.shape)
    values = quantize_affine(matrix, block, scales, zeros, torch.int8, *_RANGE)
    parts = {"int4": values, "scales": scales, "zeros": zeros}
    stored, *parameters = (add_buffer(module, f"{name}_{part}", tensor) for part, tensor in parts.items())
    return module.graph.call_function(dequantize_affine, (stored, block, *parameters, torch.int8, *_RANGE))


def _rounded_per_token(x: torch.Tensor) -> torch.Tensor:
    block = (*[1] * (x.dim() - 1), x.shape[-1])
    scales, zeros = choose_qparams_affine(
        x, MappingType.ASYMMETRIC, block, torch.int8, -128, 127, _EPSILON, torch.float32, torch.int8
    )
    values = quantize_affine(x, block, scales, zeros, torch.int8, -128, 127)
    return dequantize_affine(values, block, scales, zeros, torch.int8, -128, 127)
