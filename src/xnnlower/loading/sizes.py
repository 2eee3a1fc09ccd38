"""The sizes that a program's inputs may take, and inputs at several of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from xnnlower.backend.ir.sizes import evaluated, symbol_range
from xnnlower.backend.reading.calls import tensors_of, value_of


def input_nodes(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def sizes_of_axis(size: int | torch.SymInt, program: ExportedProgram) -> range:
    ranges = _symbol_ranges(size, program)
    smallest = evaluated(size, {symbol: values[0] for symbol, values in ranges.items()})
    largest = evaluated(size, {symbol: values[-1] for symbol, values in ranges.items()})
    return range(smallest, largest + 1)


def unbounded_inputs(program: ExportedProgram) -> list[str]:
    def is_unbounded(node: fx.Node) -> bool:
        symbols = (symbol for size in _axes(node) for symbol in _symbol_ranges(size, program))
        return any(not program.range_constraints[symbol].upper.is_Integer for symbol in symbols)

    return [node.name for node in input_nodes(program) if is_unbounded(node)]


def at_other_sizes(program: ExportedProgram, arguments: Sequence[Any]) -> list[list[Any]]:
    """The arguments cut or repeated to the smallest sizes, to sizes between, and to the largest.

    Reusing the example's values keeps token ids and masks valid.
    """
    nodes = input_nodes(program)
    ranges: dict[sympy.Symbol, range] = {}
    for size in (size for node in nodes for size in _axes(node)):
        ranges |= _symbol_ranges(size, program)
    choices = [
        {symbol: values[0] for symbol, values in ranges.items()},
        # Each axis goes a different part of the way, since equal sizes would hide two axes that were mixed up.
        {symbol: values[len(values) // (2 + n)] for n, (symbol, values) in enumerate(ranges.items())},
        {symbol: values[-1] for symbol, values in ranges.items()},
    ]
    samples = {shapes_of(arguments): list(arguments)}
    for choice in choices:
        sample = [_resized(argument, value_of(node), choice) for argument, node in zip(arguments, nodes, strict=True)]
        samples.setdefault(shapes_of(sample), sample)
    return list(samples.values())[1:]


def shapes_of(arguments: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(argument.shape for argument in arguments if isinstance(argument, np.ndarray))


def _axes(node: fx.Node) -> list[int | torch.SymInt]:
    return [size for tensor in tensors_of(node) for size in tensor.shape]


def _symbol_ranges(size: int | torch.SymInt, program: ExportedProgram) -> dict[sympy.Symbol, range]:
    if not isinstance(size, torch.SymInt):
        return {}
    # Tracing takes every size to be 2 or more, and only the program remembers that the user allowed 1.
    starts = {symbol: max(int(program.range_constraints[symbol].lower), 1) for symbol in size.node.expr.free_symbols}
    return {symbol: range(start, symbol_range(symbol, size.node.shape_env).stop) for symbol, start in starts.items()}


def _resized(argument: Any, value: Any, choice: dict[sympy.Symbol, int]) -> Any:
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        argument = argument.take(range(evaluated(size, choice)), axis, mode="wrap")
    return argument
