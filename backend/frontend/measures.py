"""Zeros of a dynamic length. A delegate is told no size, so it takes each from a tensor that it has."""

from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.sizes import Size, Varying, may_be_empty, replaced


class Measures:
    def __init__(self) -> None:
        self._axes: dict[Varying, tuple[Node, int]] = {}

    def take_in(self, node: Node) -> None:
        for axis, size in enumerate(node.shape):
            if isinstance(size, Varying) and not any(map(may_be_empty, replaced(node.shape, axis, 1))):
                self._axes.setdefault(size, (node, axis))

    def zeros(self, size: Size) -> Node:
        """The size is that of an axis, or a multiple of one with a fixed number more or fewer."""
        assert isinstance(size, Varying)
        if size in self._axes:
            return self._beside(size)
        for known in self._axes:
            times = (size.largest - size.smallest) // (known.largest - known.smallest)
            if times and isinstance(more := size - times * known, int):
                repeated = nodes.pad_axis(nodes.reshape(self._beside(known), (1, known)), 0, 0, times - 1)
                longer = nodes.pad_axis(nodes.reshape(repeated, (times * known,)), 0, 0, max(more, 0))
                return nodes.narrow(longer, 0, max(-more, 0), size)
        raise NeedsStaticSize("no tensor in the delegate has the dynamic size that it must be repeated to")

    def _beside(self, size: Varying) -> Node:
        node, axis = self._axes[size]
        for other in range(node.rank):
            node = node if other == axis else nodes.narrow(node, other, 0, 1)
        # Padding, unlike multiplying by zero, is clean whatever the values are.
        column = nodes.reshape(nodes.convert(node, FLOAT), (1, size))
        return nodes.reshape(nodes.narrow(nodes.pad_axis(column, 0, 1, 0), 0, 0, 1), (size,))
