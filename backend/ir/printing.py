"""A graph as text, one node to a line, for debugging and for the docs."""

from collections.abc import Sequence

from xnnlower.backend.ir.graph import Node, in_order


def listing(outputs: Sequence[Node]) -> str:
    """A constant is shown where it is read, by its shape."""
    names = {node: f"%{i}" for i, node in enumerate(node for node in in_order(outputs) if not node.is_constant)}
    lines = []
    for node, name in names.items():
        operands = ", ".join(names.get(x) or f"{x.op.name.lower()}{list(x.shape)}" for x in node.inputs)
        lines.append(f"{name} = {node.op.name}({operands}): {node.type.datatype.name.lower()}{list(node.shape)}")
    return "\n".join(lines)
