"""Folds the scales of an image's normalization into its first convolution.

`(x / 255 - mean) / deviation` becomes one addition. The shift has to stay, since the convolution pads with zeros.
"""

import torch

from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import constant_of, filter_of, with_filter
from xnnlower.backend.ir.weights import all_finite, is_moderate
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op

_FARTHEST = 8


@rule(Op.Conv2d, breaks=Need.EXACT)
def fold_input_scale_into_filter(node: Node, readers: Readers) -> Node | None:
    filter = filter_of(node)
    if node.params.groups > 1 or filter.scales is not None or filter.is_half:
        return None
    if not (found := _unscaled(node.source, 3, readers, _FARTHEST)):
        return None
    source, scales = found
    scaled = filter.scaled(scales.reshape(1, 1, 1, -1))
    return with_filter(node.reading(source), scaled) if scaled else None


def _unscaled(node: Node, axis: int, readers: Readers, reach: int) -> tuple[Node, torch.Tensor] | None:
    """A node without one multiplication, and the factors that restore it: one, or one for each index of the axis."""
    if (
        not reach
        or not node.inputs
        or node.type != FLOAT
        or node.needs & Need.EXACT
        or node.bounds
        or not readers.single(node)
    ):
        return None
    constant = _along(node, axis) if node.op in (Op.Multiply, Op.Div, Op.Add) else None
    if constant is not None and node.op is not Op.Add:
        return (node.source, constant if node.op is Op.Multiply else 1 / constant) if is_moderate(constant) else None
    if constant is not None and Need.ZEROS in node.source.needs:
        return None  # The shift may cancel to exact zeros, and would not once it is scaled.
    if (inner_axis := axis if constant is not None else _axis_in_source(node, axis)) is None:
        return None
    if not (found := _unscaled(node.source, inner_axis, readers, reach - 1)):
        return None
    source, scales = found
    if constant is None:
        return node.reading(source), scales
    shifts = (constant / scales).reshape([-1 if other == axis else 1 for other in range(node.rank)])
    return (node.but(inputs=(source, nodes.constant(shifts))), scales) if all_finite(shifts) else None


def _along(node: Node, axis: int) -> torch.Tensor | None:
    """The second operand as a vector, if it is constant and varies along this axis at most."""
    values = constant_of(node.inputs[1])
    if values is None or node.source.shape != node.shape:
        return None
    shape = (1,) * (node.rank - values.dim()) + tuple(values.shape)
    return values.flatten() if values.numel() == shape[axis] else None


def _axis_in_source(node: Node, axis: int) -> int | None:
    """If a factor along the axis can just as well follow the node."""
    match node.op:
        case Op.StaticTranspose:
            return int(node.params.perm[axis])
        case Op.StaticResizeBilinear2D if axis == 3:
            return axis
        case Op.StaticReshape if node.source.rank:
            if axis == node.rank - 1 and node.source.shape[-1] == node.shape[-1]:
                return node.source.rank - 1
    return None
