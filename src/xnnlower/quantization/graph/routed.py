"""A layer of experts as one linear, of whose rows each token uses only some."""

import torch
from torch.nn import functional

from xnnlower.quantization.graph.deferred import narrowed


def routed_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, chosen: torch.Tensor, experts: int
) -> torch.Tensor:
    """The weight and the bias hold the rows of one expert after another.

    `chosen` is [tokens, choices], `x` is [tokens, 1 or choices, inputs], and the result is [tokens, choices, outputs].
    """
    outputs, x = len(weight) // experts, x.expand(*chosen.shape, -1)
    result = x.new_zeros(*chosen.shape, outputs)
    for expert in chosen.unique().tolist():
        is_own = chosen == expert
        result[is_own] = functional.linear(x[is_own], narrowed(weight, expert * outputs, outputs))
    return result if bias is None else result + bias.view(experts, outputs)[chosen]


def summed_by_row(values: torch.Tensor, chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """From a value for each element of a routed linear's result, to their sum for each row of its weight."""
    return values.new_zeros(experts, values.shape[-1]).index_add_(0, chosen.flatten(), values.flatten(0, 1)).flatten()
