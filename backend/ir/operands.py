"""What rules ask about a node's operands."""

from __future__ import annotations

import torch

from xnnlower.backend.ir.graph import FLOAT, Node, Virtual
from xnnlower.backend.ir.weights import Weights, all_finite
from xnnlower.serialization.graph import Op


def constant_of(node: Node) -> torch.Tensor | None:
    return node.params.real() if node.op is Virtual.CONSTANT else None


def scalar_of(node: Node) -> float | None:
    return node.params.real().item() if node.op is Virtual.CONSTANT and node.count == 1 else None


def channel_operand(node: Node, op: Op) -> torch.Tensor | None:
    """For `op(x, constant)` with one finite constant for each index of the last axis, those constants."""
    if node.op is not op or node.type != FLOAT or node.source.shape != node.shape or not node.rank:
        return None
    operand, channels = node.inputs[1], node.shape[-1]
    if operand.op is not Virtual.CONSTANT or not isinstance(channels, int) or any(n != 1 for n in operand.shape[:-1]):
        return None
    values = operand.params.real().reshape(-1).expand(channels)
    return values if all_finite(values) else None


def filter_of(node: Node) -> Weights:
    return node.inputs[1].params


def bias_of(node: Node) -> torch.Tensor | None:
    return node.inputs[2].params.real() if len(node.inputs) > 2 else None


def output_axis(node: Node) -> int:
    """The filter's axis of output channels."""
    return 3 if node.op is Op.DepthwiseConv2d else 0


def is_widening(node: Node) -> bool:
    return node.op is Op.Convert and node.type == FLOAT
