"""Zeros of a dynamic length. A delegate is told no size, so it takes each from a tensor that it has."""

from xnnlower.backend.errors import NeedsStaticSize
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import Size, Varying, may_be_empty, replaced


class Measures:
    def __init__(self) -> None:
        self._axes: dict[Varying, tuple[Node, int]] = {}
        self._settled: set[Varying] = set()

    def take_in(self, node: Node) -> None:
        """An input serves best. Otherwise the latest node does, since one more reader keeps a layer from fusing."""
        for axis, size in enumerate(node.shape):
            if not isinstance(size, Varying) or any(map(may_be_empty, replaced(node.shape, axis, 1))):
                continue
            if size not in self._settled:
                self._axes[size] = node, axis
            if node.op is Virtual.INPUT:
                self._settled.add(size)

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
        self._settled.add(size)  # So that all which is computed from the size is shared.
        return nodes.zeros_along(node, axis)
