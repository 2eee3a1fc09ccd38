"""Runs a graph with quantized weights in PyTorch, without ever holding a whole matrix of them in float."""

from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.deferred import Deferred
from xnnlower.quantization.rounding import operators

_LOOKUPS = operators.integer_lookup, operators.nibble_lookup, operators.refined_lookup


class Simulation(fx.Interpreter):
    """For linears and tables."""

    def __init__(self, module: fx.GraphModule, rounds_inputs: bool = True) -> None:
        super().__init__(module)
        self._rounds_inputs = rounds_inputs

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is operators.rounded_rows and not self._rounds_inputs:
            return args[0]
        if target is operators.real_channels:
            return real_rows(*args[:2])
        if target in _LOOKUPS:
            indices, *tables = args
            rows, places = indices.unique(return_inverse=True)
            return target(places, *(table[rows] for table in tables))
        return super().call_function(target, args, kwargs)


def real_rows(values: torch.Tensor, scales: torch.Tensor) -> Deferred:
    return Deferred(values.shape, lambda rows: values[rows] * scales[rows, None])
