"""Values outside the delegates whose layout ExecuTorch changes after partitioning.

It gives a few of its own kernels a contiguous copy of a channels_last operand, so that their results, and what follows
from them, turn contiguous too. A delegate would read those in the order that it was built for.
"""

from collections.abc import Container, Sequence

from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.frontend.boundary import dim_order
from xnnlower.backend.insides import MADE_CONTIGUOUS
from xnnlower.backend.reading.calls import tensors_of

_UNSETTLED = Unsupported(
    "it reads a channels_last tensor whose layout ExecuTorch changes later",
    "Export with contiguous inputs and weights.",
)


def readers_of_unsettled(nodes: Sequence[fx.Node], claimed: Container[fx.Node]) -> dict[fx.Node, Unsupported]:
    unsettled: set[fx.Node] = set()
    refusals = {}
    for node in nodes:
        follows = any(source in unsettled for source in node.all_input_nodes)
        if follows and node in claimed:
            refusals[node] = _UNSETTLED
        starts = node not in claimed and node.target in MADE_CONTIGUOUS and _is_permuted(node.all_input_nodes[0])
        if (starts or follows) and _is_permuted(node):
            unsettled.add(node)
    return refusals


def _is_permuted(node: fx.Node) -> bool:
    return any(order != sorted(order) for order in map(dim_order, tensors_of(node)))
