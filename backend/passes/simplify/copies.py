"""Removes copying: merges and cancels reshapes, transposes, slices, pads and concatenations."""

import itertools
import operator

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import cuts, nodes
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.layers import OUTPUT_TILE, behind, bias_of, filter_of, with_weights
from xnnlower.backend.ir.sizes import count_varying, example
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import BINARY, CONCATENATE_BY_COUNT, CONCATENATIONS, CONVOLUTIONS, Datatype, Op, Slice


@rule(Op.StaticReshape)
def merge_reshapes(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op is Op.StaticReshape and nodes.can_reshape(inner.source.shape, node.shape):
        return nodes.reshape(inner.source, node.shape)
    return None


@rule(*BINARY)
def broadcast_instead_of_reshaping(node: Node, readers: Readers) -> Node | None:
    """Broadcasting adds leading axes of size 1 for nothing."""
    for side, (operand, other) in enumerate((node.inputs, node.inputs[::-1])):
        if operand.op is Op.StaticReshape and other.rank == node.rank:
            plain = operand.source
            if (1,) * (operand.rank - plain.rank) + plain.shape == operand.shape:
                return node.but(inputs=(other, plain) if side else (plain, other))
    return None


def unwound(node: Node, readers: Readers) -> tuple[Tensor, int]:
    """The node as a view of what lies behind its unshared reshapes and transposes, and the count of transposes."""
    if node.op not in (Op.StaticReshape, Op.StaticTranspose) or count_varying(node.shape + node.source.shape) > 2:
        return Tensor.of(node), 0
    inner, transposes = unwound(node.source, readers) if readers.single(node.source) else (Tensor.of(node.source), 0)
    if node.op is Op.StaticReshape:
        return inner.reshape(node.shape), transposes
    return inner.permute(node.params.perm), transposes + 1


@rule(Op.StaticTranspose)
def merge_transposes(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op is Op.StaticTranspose:
        merged = nodes.transpose(inner.source, [inner.params.perm[axis] for axis in node.params.perm])
        return merged if readers.single(inner) or merged is inner.source else None
    if inner.op is not Op.StaticReshape or inner.source.op is not Op.StaticTranspose:
        return None
    view, transposes = unwound(node, readers)
    if transposes < 2:
        return None
    # A reshape that cuts across the axes has already made a transpose of its own, behind the view.
    chain = [node]
    while chain[-1].op in (Op.StaticReshape, Op.StaticTranspose):
        chain.append(chain[-1].source)
    merged = view.contiguous()
    remaining = sum(step.op is Op.StaticTranspose for step in in_order([merged], chain))
    return merged if remaining < transposes else None


def _cuts(node: Node) -> list[int]:
    return [axis for axis in range(node.rank) if node.shape[axis] != node.source.shape[axis]]


@rule(Op.StaticSlice)
def merge_slices(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op is not Op.StaticSlice or count_varying(inner.source.shape[axis] for axis in _cuts(node)):
        return None
    offsets = tuple(map(operator.add, node.params.offsets, inner.params.offsets))
    sizes = tuple(outer or size for outer, size in zip(node.params.sizes, inner.params.sizes, strict=True))
    return node.reading(inner.source, params=Slice(offsets, sizes))


@rule(Op.StaticConstantPad)
def merge_pads(node: Node, readers: Readers) -> Node | None:
    inner = node.source
    if inner.op is not node.op or inner.params.padding_value != node.params.padding_value or not readers.single(inner):
        return None
    before = list(map(operator.add, node.params.pre_paddings, inner.params.pre_paddings))
    after = list(map(operator.add, node.params.post_paddings, inner.params.post_paddings))
    return nodes.pad(inner.source, before, after, node.params.padding_value)


@rule(Op.StaticSlice)
def slice_inside_one_part(node: Node, readers: Readers) -> Node | None:
    """A slice of a concatenation that stays within one of its inputs reads that input."""
    joined = node.source
    if joined.op not in CONCATENATIONS or _cuts(node) != [joined.params.axis]:
        return None
    axis = joined.params.axis
    if count_varying([joined.shape[axis]]):
        return None
    start, length = node.params.offsets[axis], example(node.shape[axis])
    for part in joined.inputs:
        size = example(part.shape[axis])
        if start >= 0 and start + length <= size:
            return nodes.narrow(part, axis, start, length)
        start -= size
    return None


@rule(Virtual.FROM_END)
def crop_in_window(node: Node, readers: Readers) -> Node | None:
    """A causal convolution pads both ends and drops the last results, which less padding does for nothing."""
    (axis, _), layer = node.params, node.source
    if not readers.single(layer) or not (own := cuts.own_step(node, axis)) or not (cut := own.reads[0][1]):
        return None
    step = cuts.step_of(layer, cut) if layer.op in (*CONVOLUTIONS, Op.StaticConstantPad) else None
    is_whole = step and (read := step.reads[0][1]) and read.length == layer.source.shape[axis]
    return step.build(*layer.inputs) if step and is_whole else None


@rule(*CONCATENATIONS)
def flatten_concatenations(node: Node, readers: Readers) -> Node | None:
    for i, part in enumerate(node.inputs):
        if part.op in CONCATENATIONS and part.params == node.params and readers.single(part):
            parts = [*node.inputs[:i], *part.inputs, *node.inputs[i + 1 :]]
            if len(parts) in CONCATENATE_BY_COUNT and node.inputs.count(part) == 1:
                return nodes.concatenate(parts, node.params.axis)
    return None


@rule(*CONCATENATIONS)
def rejoin_adjacent_slices(node: Node, readers: Readers) -> Node | None:
    axis = node.params.axis
    for i, (left, right) in enumerate(itertools.pairwise(node.inputs)):
        if (
            left.op is right.op is Op.StaticSlice
            and left.source is right.source
            and _cuts(left) == _cuts(right) == [axis]
        ):
            start = left.params.offsets[axis]
            if start + left.shape[axis] == right.params.offsets[axis]:
                whole = nodes.narrow(left.source, axis, start, left.shape[axis] + right.shape[axis])
                return nodes.concatenate([*node.inputs[:i], whole, *node.inputs[i + 2 :]], axis)
    return None


def _drops_padding(cut: Node) -> bool:
    """Whether the slice only drops what fills the last tile of outputs, which the kernel computes anyway."""
    kept = example(cut.shape[-1])
    return cut.source.shape[-1] == kept + -kept % OUTPUT_TILE and cut.params.offsets[-1] == 0


@rule(Op.StaticSlice)
def split_fused_linear(node: Node, readers: Readers) -> Node | None:
    """A linear whose columns are only ever sliced apart, as in fused attention, becomes one linear for each slice."""
    layer = node.source
    if layer.op is not Op.FullyConnected or layer.type != FLOAT or filter_of(layer).shared:
        return None
    source = behind(layer.source)
    if source.op is Virtual.DYNAMIC_QUANTIZE or source.type.datatype is Datatype.QDINT8:
        return None  # Each part would quantize the input again.
    last = node.rank - 1
    slices = readers.of(layer) or [node]
    if _cuts(node) != [last] or not all(cut and cut.op is Op.StaticSlice for cut in slices):
        return None
    width = example(node.shape[last])
    # A slice that is left would keep the whole linear.
    is_ragged = any(example(cut.shape[last]) < 32 or example(cut.shape[last]) % 8 for cut in (node, *slices) if cut)
    if sum(cut.count for cut in slices if cut) > layer.count or is_ragged or _drops_padding(node):
        return None
    rows = slice(node.params.offsets[last], node.params.offsets[last] + width)
    bias = bias_of(layer)
    filter = filter_of(layer).moved(lambda values: values[rows])
    return with_weights(layer.but(shape=node.shape), filter, None if bias is None else bias[rows])
