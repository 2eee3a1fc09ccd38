"""Makes every constant safe on the stock runtime.

That runtime frees a delegate's constants once it has loaded them, and XNNPACK copies only those that it packs. So any
other constant becomes the filter of a FullyConnected whose input is 1.0, and is made anew at each run.
"""

from collections.abc import Sequence

import torch

from xnnlower.backend.builder.elementwise import as_tensor, clamp, minimum, subtract
from xnnlower.backend.builder.logic import select
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import FLOAT, Virtual
from xnnlower.backend.ir.weights import LARGE, SMALL, Weights, without_repeats
from xnnlower.serialization.graph import WEIGHTED, Op


def is_packed(reader: Node, position: int) -> bool:
    if reader.op is Op.BatchMatrixMultiply:
        return position == 1 and reader.type == FLOAT
    return reader.op in WEIGHTED and position > 0


def is_illegal(node: Node) -> bool:
    dangles = any(x.op is Virtual.CONSTANT and not is_packed(node, i) for i, x in enumerate(node.inputs))
    return dangles or not (isinstance(node.op, Op) or node.op in (Virtual.INPUT, Virtual.CONSTANT, Virtual.INDICES))


def make_constants_at_run_time(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    live = [node for node in in_order(outputs) if node.op is Virtual.INPUT]
    one = one_beside(nodes.corner(min(live or inputs, key=lambda node: (node.type != FLOAT, node.params))))
    made: dict[Node, Node] = {}

    def safe(node: Node) -> Node:
        if node.op is Virtual.CONSTANT and node not in made:
            formula = _formula(node)
            made[node] = substitute([formula], with_safe_inputs)[0] if formula else _multiplied(one, node)
        return made.get(node, node)

    def with_safe_inputs(node: Node, original: Node) -> Node:
        sources = enumerate(node.inputs)
        return node.but(inputs=tuple(source if is_packed(node, i) else safe(source) for i, source in sources))

    return [safe(node) for node in substitute(outputs, with_safe_inputs)]


def one_beside(source: Node) -> Node:
    """1.0, as padding beside a float32 tensor."""
    return nodes.reshape(nodes.corner(nodes.pad(source, (1,) * source.rank, (0,) * source.rank, 1.0)), (1,))


def _multiplied(one: Node, constant: Node) -> Node:
    weights = constant.params
    values = weights.values if weights.values.dtype == torch.float16 else weights.real()
    column = nodes.constant(Weights(values.reshape(-1, 1), None, weights.external_tag))
    row = nodes.fully_connected(nodes.reshape(one, (1,) * max(constant.rank, 1)), column)
    row.origins = constant.origins
    return nodes.convert(nodes.reshape(row, constant.shape), constant.type)


def _formula(constant: Node) -> Node | None:
    """Nodes that compute a large constant from much smaller ones."""
    if constant.count <= SMALL:
        return None
    values = constant.params.real()
    core = without_repeats(values)
    if core.numel() == 1:
        corner = nodes.constant(Weights(core, None, constant.params.external_tag))
        filled = nodes.pad(corner, (0,) * constant.rank, [size - 1 for size in values.shape], core.item())
        return nodes.convert(filled, constant.type)
    if core.shape != values.shape:
        tensor = Tensor.of(nodes.constant(Weights(core, None, constant.params.external_tag)))
    elif constant.count > LARGE and (band := _band(values)) is not None:
        tensor = band
    else:
        return None
    return nodes.convert(tensor.expand(constant.shape).contiguous(), constant.type)


def _band(values: torch.Tensor) -> Tensor | None:
    """A mask of two values in which one fills a single stretch of each row, such as a causal mask."""
    inside, length = values.max(), values.shape[-1]
    outside = values.min()
    if length < 16 or values.numel() < 16 * length or not ((values == inside) | (values == outside)).all():
        return None
    for chosen, other in ((inside, outside), (outside, inside)):
        hits = values == chosen
        starts = hits.byte().argmax(-1, keepdim=True).float()
        ends = starts + hits.sum(-1, keepdim=True)
        columns = torch.arange(float(length))
        if torch.equal(hits, (columns >= starts) & (columns < ends)):
            at = as_tensor(columns)
            within = clamp(minimum(subtract(at, as_tensor(starts - 1)), subtract(as_tensor(ends), at)), 0, 1)
            return select(within, chosen.item(), other.item())
    return None
