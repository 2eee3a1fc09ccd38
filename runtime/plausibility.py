"""Spots a damaged size before it turns into a huge allocation.

A fixed ceiling can't do that, since it must leave room for large real models. But a graph says everything twice:
in its nodes' parameters, and in the example sizes of its values. Damage to one makes the two disagree.
"""

import math
from collections.abc import Mapping

from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Graph, Pooling, Shape

# Below this many elements or table entries, anything goes.
_HARMLESS = 2**22
_GROWTH = 4
_TAPS_PER_PIXEL = 4096
_SPARE_PADDING = 1024


def check_plausible(graph: Graph, shapes: Mapping[int, Shape]) -> None:
    """`shapes` are those inferred from the inputs' example sizes."""
    for value_id, shape in shapes.items():
        declared = graph.values[value_id].dims
        if _span(shape) > max(_HARMLESS, _GROWTH * _span(declared)):
            raise FormatError(f"value {value_id} is declared as {list(declared)}, but would grow to {list(shape)}")
    for index, node in enumerate(graph.nodes):
        if isinstance(node.params, Pooling):
            image, result = shapes[node.inputs[0]], shapes[node.outputs[0]]
            if problem := _pooling_problem(node.params, image, result):
                raise FormatError(f"node {index} ({node.op.name}) has {problem}, for an image of {list(image)}")


def _pooling_problem(window: Pooling, image: Shape, result: Shape) -> str | None:
    """XNNPACK tabulates every tap of every window, which can cost far more than any shape shows."""
    _, height, width, _ = image
    # A maximum over a dynamic axis is one window as large as the axis may get, with a stride to match.
    too_high = window.kernel_height > max(height, window.stride_height)
    too_wide = window.kernel_width > max(width, window.stride_width)
    taps = math.prod(result[1:3]) * window.taps
    if (too_high or too_wide) and taps > max(_HARMLESS, _TAPS_PER_PIXEL * height * width):
        return f"a {window.kernel_height}x{window.kernel_width} window"
    # Placing a dilated tap takes time in proportion to its distance from the image.
    spare_rows = max(window.padding_top, window.padding_bottom) - window.extent_height - window.stride_height
    spare_columns = max(window.padding_left, window.padding_right) - window.extent_width - window.stride_width
    if max(spare_rows, spare_columns) > _SPARE_PADDING:
        return "far more padding than its window covers"
    return None


def _span(shape: Shape) -> int:
    return math.prod(size for size in shape if size)
