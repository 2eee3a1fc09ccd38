"""What the partitioner learns from the whole program, and leaves on each node for the delegate that gets it."""

from typing import NamedTuple

from torch import fx

FACTS = "xnnlower_facts"  # The key in a node's meta.


class Facts(NamedTuple):
    exact: bool = False  # A step function reads the result, so it must be rounded no more than eager rounds it.
    suspect: bool = False  # It may hold NaN or infinity.
    keeps_float32: bool = False  # `precision="fp16"` leaves it alone.
    whole: bool = False  # Its integers are exact in float32.


def facts_of(node: fx.Node) -> Facts:
    return node.meta.get(FACTS, Facts())
