"""Calls an operator's visitor with the arguments that it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize, Unsupported
from xnnlower.backend.facts import facts_of
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.sizes import shape_of, size_of
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.quantization import integer_values
from xnnlower.backend.operators.registry import Trait, config_of
from xnnlower.backend.reading.calls import arguments_of, item_of, tensors_of, value_of


def visit(node: fx.Node, tensor_of: Callable[[fx.Node], Any]) -> list[Any]:
    """The node's first results, as far as they are used."""
    config, arguments = config_of(node), arguments_of(node)
    assert config is not None

    def converted(name: str, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [converted(name, item) for item in given]
        if not isinstance(given, fx.Node):
            return given
        value = value_of(given)
        if isinstance(value, torch.Tensor):
            return tensor_of(given) if config.traits & Trait.QUANTIZATION else _as_float(tensor_of(given))
        if isinstance(value, int | torch.SymInt):
            size = size_of(value)
            if isinstance(size, int) or name in config.dynamic_sizes:
                return size
        raise NeedsStaticSize(f"its argument `{name}` is computed at run time")

    given = {name: converted(name, arguments[name]) for name in config.parameters & arguments.keys()}
    if "out" in config.parameters:
        first = tensors_of(node)[0]
        given["out"] = Result(shape_of(first), first.dtype)
    if "dtypes" in config.parameters:
        given["dtypes"] = {name: value_of(x).dtype for name, x in arguments.items() if isinstance(x, fx.Node)}
    if "used" in config.parameters:
        given["used"] = [item_of(user)[1] for user in node.users if user.users]
    if "exact" in config.parameters:
        given["exact"] = facts_of(node).exact
    if "finite" in config.parameters:
        given["finite"] = all(facts_of(x).range.is_finite for x in node.all_input_nodes)
    result = config.visitor(**given)
    return result if isinstance(result, list) else [result]


def _as_float(operand: Any) -> Tensor:
    if not isinstance(operand, Tensor):
        raise Unsupported("it reads a quantization parameter that XNNPACK keeps to itself")
    return operand if operand.node.type == FLOAT else integer_values(operand)
