"""Activations in the form that NEON computes in the fewest instructions."""

from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import is_widening
from xnnlower.backend.passes.rewriter import Readers, rule
from xnnlower.serialization.graph import Op


@rule(Op.Multiply, breaks=Need.EXACT | Need.RELATIVE)
def silu_by_tanh(node: Node, readers: Readers) -> Node | None:
    """x sigmoid(x) is h (tanh(h) + 1), with h = x / 2. The sigmoid's kernel reads a table one lane at a time.

    Between quantized values the whole chain is one lookup anyway, and in float16 the sum would cancel too much.
    """
    for x, gate in (node.inputs, node.inputs[::-1]):
        if gate.op is Op.Sigmoid and gate.source is x and readers.single(gate):
            if node.precision != FLOAT or is_widening(x):
                return None
            half = nodes.binary(Op.Multiply, x, nodes.scalar(0.5))
            return nodes.binary(Op.Multiply, nodes.with_scalar(Op.Add, nodes.unary(Op.Tanh, half), 1), half)
    return None
