"""Spots a damaged size before it turns into a huge allocation.

A fixed ceiling can't do that, since it must leave room for large real models. But a graph says everything twice:
in its nodes' parameters, and in the example sizes of its values. Damage to one makes the two disagree.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Graph, Pooling, Shape

# Below this many elements or table entries, anything goes.
_HARMLESS = 2**22
_GROWTH = 4
_TAPS_PER_PIXEL = 4096


def check_plausible(graph: Graph, shapes: Mapping[int, Shape]) -> None:
    """`shapes` are those inferred from the inputs' example sizes."""
    for value_id, shape in shapes.items():
        declared = graph.values[value_id].dims
        if _span(shape) > max(_HARMLESS, _GROWTH * _span(declared)):
            raise FormatError(f"value {value_id} is declared as {list(declared)}, but would grow to {list(shape)}")
    for index, node in enumerate(graph.nodes):
        if not isinstance(window := node.params, Pooling):
            continue
        # A window may be larger than its image, and then no shape shows its size. XNNPACK tabulates every tap.
        _, height, width, _ = shapes[node.inputs[0]]
        taps = math.prod(shapes[node.outputs[0]][1:3]) * window.taps
        oversized = window.kernel_height > height or window.kernel_width > width
        if oversized and taps > max(_HARMLESS, _TAPS_PER_PIXEL * height * width):
            raise FormatError(
                f"node {index} ({node.op.name}) slides a {window.kernel_height}x{window.kernel_width} window "
                f"over a {height}x{width} image"
            )


def _span(shape: Shape) -> int:
    return math.prod(size for size in shape if size)
