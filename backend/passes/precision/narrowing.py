"""Moves data in its narrow type.

Visitors compute in float32 between Convert nodes. Widening moves past whatever only rearranges elements, narrowing
moves ahead of it, and where the two meet they cancel.
"""

import torch

from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, HALF, MOVEMENT, Type
from xnnlower.backend.ir.layers import is_widening
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Datatype, Op, PerTensor

CARRIERS = MOVEMENT | {Op.MaxPooling2d}


def _can_carry(node: Node, type: Type) -> bool:
    """Whether the node gives the same elements when it runs in this type."""
    if node.op not in CARRIERS or node.type != FLOAT or node.bounds:
        return False
    if node.op is Op.StaticReshape and count_varying(node.shape) > 1:
        return False
    return type == HALF or type.datatype in (Datatype.QINT8, Datatype.QUINT8)


def _holds(type: Type, value: float) -> bool:
    if isinstance(type.quantization, PerTensor):
        return value == 0
    return torch.tensor(value).half().item() == value


@rule(Op.Convert)
def cancel_round_trip(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    return inner.source if is_widening(inner) and inner.source.type == node.type else None


@rule(*CARRIERS)
def widen_later(node: Node, readers: Readers) -> Node | None:
    if not all(map(is_widening, node.inputs)) or len({source.source.type for source in node.inputs}) > 1:
        return None
    type = node.source.source.type
    if not _can_carry(node, type) or (node.op is Op.StaticConstantPad and not _holds(type, node.params.padding_value)):
        return None
    return nodes.convert(node.but(inputs=tuple(source.source for source in node.inputs), type=type), FLOAT)


@rule(Op.Convert)
def narrow_earlier(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if not _can_carry(inner, node.type) or not readers.single(inner) or inner.is_constant:
        return None
    if inner.op is Op.StaticConstantPad and not _holds(node.type, inner.params.padding_value):
        return None
    return inner.but(inputs=tuple(nodes.convert(source, node.type) for source in inner.inputs), type=node.type)
