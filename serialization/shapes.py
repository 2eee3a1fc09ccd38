"""The shape of every value, computed as XNNPACK computes it.

The backend uses the same rules on dynamic sizes, which are no ints, but have their arithmetic.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from xnnlower.serialization import graph as wire
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.graph import Convolution, Graph, Node, Op, Shape
from xnnlower.serialization.limits import MAX_ELEMENTS


def infer_shapes(graph: Graph, input_shapes: Mapping[int, Sequence[int]] | None = None) -> dict[int, Shape]:
    """Shapes by value id, given the inputs' shapes by argument position, or else their example sizes.

    The graph must pass `verify`. Raises FormatError when the shapes don't fit a node.
    """
    shapes = {value_id: value.dims for value_id, value in graph.values.items() if value.constant is not None}
    for position, value_id in graph.inputs.items():
        shapes[value_id] = graph.values[value_id].dims if input_shapes is None else tuple(input_shapes[position])
    for index, node in enumerate(graph.nodes):
        operands = [shapes[value_id] for value_id in node.inputs]
        try:
            shape = output_shape(node, operands)
            require(fits_element_limit(shape), f"its output {list(shape)} has more than {MAX_ELEMENTS} elements")
            if node.op in wire.CONVOLUTIONS and graph.values[node.inputs[0]].datatype is wire.Datatype.QDINT8:
                require(shape[0] > 0, "an empty batch crashes XNNPACK's dynamically quantized convolutions")
        except FormatError as error:
            described = " and ".join(str(list(operand)) for operand in operands)
            raise FormatError(f"node {index} ({node.op.name}) on {described}: {error}") from None
        shapes.update(dict.fromkeys(node.outputs, shape))
    return shapes


def fits_element_limit(shape: Shape) -> bool:
    # An empty tensor's other axes count too, since XNNPACK loops and sizes its tables by them.
    return math.prod(size for size in shape if size) <= MAX_ELEMENTS


def output_shape(node: Node, operands: Sequence[Shape]) -> Shape:
    shape = operands[0]
    match node.params:
        case Convolution() as convolution:
            return _convolution(node, convolution, operands)
        case wire.Pooling() as pooling:
            batch, height, width, channels = _image(shape)
            return (batch, *_slide(node, pooling, height, width), channels)
        case wire.ArgMaxPooling() as pooling:
            batch, height, width, channels = _image(shape)
            height = (pooling.padding_top + height + pooling.padding_bottom) // pooling.kernel_height
            width = (pooling.padding_left + width + pooling.padding_right) // pooling.kernel_width
            require(0 not in (height, width), "the window is larger than the image")
            return (batch, height, width, channels)
        case wire.Resize(new_height, new_width):
            batch, _, _, channels = _image(shape)
            return (batch, new_height, new_width, channels)
        case wire.Transpose(perm):
            require(len(perm) == len(shape), f"the permutation {list(perm)} has another rank")
            return tuple(shape[axis] for axis in perm)
        case wire.Reshape(new_shape):
            return _reshape(shape, new_shape)
        case wire.Slice(offsets, sizes):
            require(len(offsets) == len(shape), f"the slice has rank {len(offsets)}")
            return tuple(map(_slice_length, shape, offsets, sizes))
        case wire.Pad(before, after):
            require(len(before) == len(shape), f"the padding has rank {len(before)}")
            return tuple(map(sum, zip(before, shape, after, strict=True)))
        case wire.Concatenate(axis):
            return _concatenate(operands, axis)
    if node.op in wire.BINARY:
        return _broadcast(*operands)
    if node.op is Op.FullyConnected:
        return _fully_connected(node, operands)
    if node.op is Op.BatchMatrixMultiply:
        return _batch_matrix_multiply(node, *operands)
    if node.op is Op.GlobalAvgPooling2d:
        require(len(shape) >= 3, "it needs rank 3 or more")
        return (*shape[:-3], *((1, 1) if node.flags & wire.KEEP_DIMS else ()), shape[-1])
    if node.op is Op.Softmax:
        require(len(shape) > 0 and shape[-1] != 0, "it needs a last axis that is not empty")
    return shape


def _broadcast(left: Shape, right: Shape) -> Shape:
    sizes = []
    for a, b in zip_longest(reversed(left), reversed(right), fillvalue=1):
        require(a == b or 1 in (a, b), "the shapes don't broadcast")
        sizes.append(b if a == 1 else a)
    return tuple(reversed(sizes))


def _image(shape: Shape) -> Shape:
    require(len(shape) == 4, "it needs rank 4")
    require(0 not in shape[1:], "height, width and channels can't be empty")
    return shape


def _slide(node: Node, window: wire.Window, height: int, width: int) -> tuple[int, int]:
    if node.flags & wire.SAME_PADDING:
        return (height - 1) // window.stride_height + 1, (width - 1) // window.stride_width + 1
    height += window.padding_top + window.padding_bottom
    width += window.padding_left + window.padding_right
    # A window larger than the padded image still gives one output.
    return (
        _clamped(height - window.extent_height) // window.stride_height + 1,
        _clamped(width - window.extent_width) // window.stride_width + 1,
    )


def _convolution(node: Node, window: Convolution, operands: Sequence[Shape]) -> Shape:
    batch, height, width, channels = _image(operands[0])
    kernel = (window.kernel_height, window.kernel_width)
    if node.op is Op.DepthwiseConv2d:
        input_channels = window.groups
        output_channels = window.groups * (window.group_output_channels // window.group_input_channels)
        filter_shape = (1, *kernel, output_channels)
    else:
        input_channels = window.groups * window.group_input_channels
        output_channels = window.groups * window.group_output_channels
        filter_shape = (output_channels, *kernel, window.group_input_channels)
    require(channels == input_channels, f"it needs {input_channels} input channels")
    require(operands[1] == filter_shape, f"it needs a filter of {list(filter_shape)}")
    _check_bias(operands, output_channels)
    if node.op is not Op.ConvTranspose2d:
        return (batch, *_slide(node, window, height, width), output_channels)
    height = (height - 1) * window.stride_height + window.extent_height + window.adjustment_height
    width = (width - 1) * window.stride_width + window.extent_width + window.adjustment_width
    height -= window.padding_top + window.padding_bottom
    width -= window.padding_left + window.padding_right
    require(0 not in map(_clamped, (height, width)), "the padding leaves no output")
    return (batch, height, width, output_channels)


def _fully_connected(node: Node, operands: Sequence[Shape]) -> Shape:
    shape, filter_shape = operands[:2]
    require(len(filter_shape) == 2 and 0 not in filter_shape, "the filter must be a matrix that is not empty")
    output_channels, input_channels = filter_shape[::-1] if node.flags & wire.TRANSPOSE_WEIGHTS else filter_shape
    require(shape[-1:] == (input_channels,), f"the input's last axis must be {input_channels}")
    _check_bias(operands, output_channels)
    return (*shape[:-1], output_channels)


def _check_bias(operands: Sequence[Shape], channels: int) -> None:
    for bias in operands[2:]:
        require(bias[-1:] == (channels,) and math.prod(bias) == channels, f"it needs a bias of [{channels}]")


def _batch_matrix_multiply(node: Node, left: Shape, right: Shape) -> Shape:
    require(min(len(left), len(right)) >= 2, "it needs rank 2 or more")
    depth, columns = right[:-3:-1] if node.flags & wire.TRANSPOSE_WEIGHTS else right[-2:]
    require(left[-1] == depth, "the inner sizes differ")
    require(0 not in (depth, columns), "the second matrix can't be empty")
    return (*_broadcast(left[:-2], right[:-2]), left[-2], columns)


def _reshape(shape: Shape, new_shape: Shape) -> Shape:
    count = math.prod(shape)
    inferred = count // math.prod(size for size in new_shape if size)
    result = tuple(size or inferred for size in new_shape)
    require(math.prod(result) == count, f"the elements don't fill {list(new_shape)}")
    return result


def _slice_length(length: int, offset: int, size: int) -> int:
    rest = _clamped(length - offset)
    return length if offset == size == 0 else (size + rest - abs(size - rest)) // 2  # The lesser of the two.


def _clamped(size: int) -> int:
    """A dynamic size may be negative, where its symbol's bounds are wider than the model allows."""
    return max(size, 0) if isinstance(size, int) else size


def _concatenate(operands: Sequence[Shape], axis: int) -> Shape:
    first = operands[0]
    require(axis < len(first), f"there is no axis {axis}")
    before, after = first[:axis], first[axis + 1 :]
    for shape in operands:
        matches = len(shape) == len(first) and shape[:axis] == before and shape[axis + 1 :] == after
        require(matches, f"the shapes differ outside axis {axis}")
    return (*before, sum(shape[axis] for shape in operands), *after)
