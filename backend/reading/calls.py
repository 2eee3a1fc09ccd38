"""An FX node with its arguments bound to the operator's schema."""

import operator
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from xnnlower.serialization.graph import Source

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n\s+(?!File ")([^\n]+))?')
_TORCH_FRAME = re.compile(r"[/\\](torch|torchao|executorch)[/\\]|^<")


def target_of(node: fx.Node) -> OpOverload | None:
    """The ATen operator that the node calls, in the ATen dialect or the Edge one."""
    target = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "_op", None)
    return target if node.op == "call_function" and isinstance(target, OpOverload) else None


def name_of(node: fx.Node) -> str:
    target = target_of(node)
    return str(target) if target else str(getattr(node.target, "__name__", node.target))


def operator_of(node: fx.Node) -> str:
    """The operator's name without namespace or overload, or "" if the node calls none."""
    target = target_of(node)
    return target._opname if target else ""


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def item_of(node: fx.Node) -> tuple[fx.Node, int]:
    """The node with several results that a getitem reads, and which of them it takes."""
    parent, index = node.args
    assert isinstance(parent, fx.Node) and isinstance(index, int)
    return parent, index


def value_of(node: fx.Node) -> Any:
    """The fake tensor, size, or list of them that the node computes."""
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, torch.Tensor)]


def is_float(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_of(node))


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Every argument by name, with defaults filled in and `int[N]` broadcast. `self` and `input` are called `x`."""
    target = target_of(node)
    assert target is not None
    bound = {}
    for position, argument in enumerate(target._schema.arguments):
        given = (
            node.args[position] if position < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        )
        bound[_renamed(argument.name)] = _broadcast(given, argument)
    return bound


def defaults_of(target: OpOverload) -> dict[str, Any]:
    arguments = (argument for argument in target._schema.arguments if argument.has_default_value())
    return {_renamed(argument.name): _broadcast(argument.default_value, argument) for argument in arguments}


def _renamed(name: str) -> str:
    return "x" if name in ("self", "input") else name


def _broadcast(given: Any, argument: Any) -> Any:
    if argument.N is None or given is None:
        return given
    items = list(given) if isinstance(given, list | tuple) else [given]
    return items * argument.N if len(items) == 1 else items


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that the node belongs to."""
    return next((path for path, _ in reversed(list((node.meta.get("nn_module_stack") or {}).values()))), "")


def is_within(path: str, modules: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def location_of(node: fx.Node) -> tuple[str, str, str]:
    """File, line number and code of the innermost frame that is not inside torch."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not _TORCH_FRAME.search(frame[0])]
    return (own or frames or [("", "", "")])[-1]


def source_of(node: fx.Node) -> Source:
    """What a shipped file says of the node: no folder names and no code."""
    path, line, _ = location_of(node)
    return Source(name_of(node), module_of(node), f"{PureWindowsPath(path).name}:{line}" if path else "")
