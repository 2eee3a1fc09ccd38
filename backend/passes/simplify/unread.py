"""Computes only what is read. A classifier, for one, takes one token of its last layer."""

import contextlib
from collections.abc import Sequence

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir import cuts
from xnnlower.backend.ir.cuts import Cut, Step
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import MOVEMENT, Virtual
from xnnlower.backend.ir.sizes import example, product
from xnnlower.serialization.graph import WEIGHTED, Op

# A slice may become one for each operand, so it has to drop enough to pay for those copies.
_MOST_KEPT, _MOST_KEPT_IF_SHORT, _SHORTEST_COPY = 0.75, 0.125, 16
_MOST_COMPUTED = 0.9


def without_unread_parts(outputs: Sequence[Node]) -> list[Node] | None:
    """Moves each slice back along one axis, as far as no other reader needs more. None if that spares no arithmetic."""
    order, steps = in_order(outputs), dict[Node, Step]()
    wanted: dict[Node, Cut | None] = dict.fromkeys(outputs)
    for node in reversed(order):
        if node not in wanted:
            continue
        cut = wanted[node]
        step = cuts.step_of(node, cut) if cut else None
        if step := step if step and step.cut.share(node) <= _MOST_COMPUTED else _start(node):
            steps[node] = step
        for source, read in step.reads if step else ((source, None) for source in node.inputs):
            wanted[source] = cuts.hull(wanted.get(source, read), read)
    if all(node.op in MOVEMENT for node in steps):
        return None
    with contextlib.suppress(Unsupported):  # A dynamic axis may not bear the slices and reshapes.
        new = cuts.built([node for node in order if node in wanted], steps)
        return [new[node] for node in outputs]
    return None


def _start(node: Node) -> Step | None:
    if node.op not in (Op.StaticSlice, Virtual.FROM_END) or node.is_constant:
        return None
    shares = {axis: example(node.shape[axis]) / example(node.source.shape[axis]) for axis in range(node.rank)}
    for axis in sorted(shares, key=shares.__getitem__):
        is_long = example(product(node.shape[axis:])) >= _SHORTEST_COPY or node.source.op in WEIGHTED
        if shares[axis] <= (_MOST_KEPT if is_long else _MOST_KEPT_IF_SHORT) and (step := cuts.own_step(node, axis)):
            return step
    return None
