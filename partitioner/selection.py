"""The options that hold back nodes which xnnlower could lower."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.operators.registry import Trait, aten, has_trait
from xnnlower.backend.reading.calls import arguments_of, is_item, target_of, value_of


class ConfigPrecisionType(enum.Enum):
    FP32 = 1
    STATIC_QUANT = 2
    DYNAMIC_QUANT = 3


# Operators that reach the partitioner under another name than the one that a stock config has for them.
_ALSO_COVERS = {
    "max_pool2d": ["max_pool2d_with_indices"],
    "batch_norm": ["_native_batch_norm_legit_no_training"],
    "conv1d": ["convolution"],
    "conv2d": ["convolution"],
}


@dataclasses.dataclass(frozen=True)
class Selection:
    operators: frozenset[str] | None  # Names without namespace or overload. None: all.
    precisions: frozenset[ConfigPrecisionType]

    @staticmethod
    def of(configs: Iterable[Any] | None, precisions: Any) -> Selection:
        if isinstance(precisions, enum.Enum):
            precisions = [precisions]
        names = {_operator_name(config) for config in configs or ()}
        names.update(alias for name in list(names) for alias in _ALSO_COVERS.get(name, ()))
        return Selection(frozenset(names) or None, frozenset(map(_precision, precisions or ConfigPrecisionType)))

    def check(self, node: fx.Node) -> None:
        if has_trait(node, Trait.QUANTIZATION):
            if self.precisions == {ConfigPrecisionType.FP32}:
                raise Unsupported("config_precisions leaves out quantization")
            if self._lists(node) and ConfigPrecisionType.STATIC_QUANT in self.precisions:
                return
            # Otherwise it comes along with the operator that it belongs to.
            if not any(self._accepts(neighbour) for neighbour in _quantized_neighbours(node)):
                raise Unsupported("configs or config_precisions leaves out the operator that it belongs to")
        elif not self._lists(node):
            raise Unsupported("configs does not list it")
        elif not self._accepts(node):
            raise Unsupported(f"config_precisions leaves out {_precision_of(node).name}")

    def _lists(self, node: fx.Node) -> bool:
        target = target_of(node)
        return self.operators is None or (target is not None and target._opname in self.operators)

    def _accepts(self, node: fx.Node) -> bool:
        if not self._lists(node):
            return False
        if len(self.precisions) == len(ConfigPrecisionType):
            return True
        as_float = ConfigPrecisionType.FP32 in self.precisions and not has_trait(node, Trait.WEIGHTED)
        return as_float or _precision_of(node) in self.precisions


def _operator_name(config: Any) -> str:
    if isinstance(config, torch._ops.OpOverload):
        return config._opname
    name = getattr(config, "target_name", None)
    if not isinstance(name, str):
        raise TypeError(f"configs takes ATen operators or ExecuTorch's XNNPACK config classes, not {config!r}")
    return name.split(".")[0]


def _precision(member: Any) -> ConfigPrecisionType:
    if not isinstance(member, enum.Enum) or member.name not in ConfigPrecisionType.__members__:
        raise TypeError(f"config_precisions takes members of ConfigPrecisionType, not {member!r}")
    return ConfigPrecisionType[member.name]


def _precision_of(node: fx.Node) -> ConfigPrecisionType:
    if has_trait(node, Trait.CLAMPS) and has_trait(node.all_input_nodes[0], Trait.WEIGHTED):
        fused = _precision_of(node.all_input_nodes[0])
        if fused is ConfigPrecisionType.STATIC_QUANT:
            return fused
    sources = [_behind_views(x) if has_trait(node, Trait.WEIGHTED) else x for x in node.all_input_nodes]
    dequantized = [source for source in sources if has_trait(source, Trait.QUANTIZATION)]
    if any(_is_chosen_at_run_time(source) for source in dequantized):
        return ConfigPrecisionType.DYNAMIC_QUANT
    return ConfigPrecisionType.STATIC_QUANT if dequantized else ConfigPrecisionType.FP32


def _is_chosen_at_run_time(dequantize: fx.Node) -> bool:
    return any(is_item(source) and has_trait(source, Trait.QUANTIZATION) for source in dequantize.all_input_nodes)


def _behind_views(node: fx.Node) -> fx.Node:
    while has_trait(node, Trait.MOVES) and has_trait(node, Trait.LIGHT) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _quantized_neighbours(node: fx.Node) -> list[fx.Node]:
    """The operator that a static quantize follows, or those that any other quantization node leads to."""
    if not has_trait(node, Trait.LIGHT):
        return node.all_input_nodes[:1]
    found = []
    for user in node.users:
        found += (
            _quantized_neighbours(user)
            if has_trait(user, Trait.QUANTIZATION) and has_trait(user, Trait.LIGHT)
            else [user]
        )
    return found


def float_linear_weights(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The stored weights and biases of float32 linears."""
    found: set[fx.Node] = set()
    for node in nodes:
        if target_of(node) in (aten.linear.default, aten.addmm.default, aten.mm.default):
            operands = [_behind_views(x) for x in arguments_of(node).values() if isinstance(x, fx.Node)]
            if _precision_of(node) is ConfigPrecisionType.FP32 and value_of(node).dtype == torch.float32:
                found.update(operand for operand in operands if operand.op == "placeholder")
    return found
