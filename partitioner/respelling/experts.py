"""A product with weights that an index picks, as one linear for each weight, on the rows that picked it.

No weight is copied or packed at run time, and one that no row picks is not even read.
"""

import math
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, is_float, operator_of, value_of
from xnnlower.partitioner.counted import counted_symbols
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.editing import derived, spell_as
from xnnlower.partitioner.respelling.picking import from_the_start, true_positions

DECOMPOSED = ()
# A smaller weight is copied sooner than its rows are sorted out. More weights would take too long to export.
_FEWEST_ELEMENTS, _MOST_WEIGHTS = 4096, 256


class _Product(NamedTuple):
    """As an einsum, with a letter for each axis. The picked weights have the index's axes, and then a matrix's."""

    node: fx.Node
    x: fx.Node
    weights: fx.Node
    chosen: fx.Node
    letters: tuple[str, str, str]  # Of `x`, the picked weights and the result.


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(_products(program, policy))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    products = list(_products(program, policy))
    for node, x, weights, index, letters in products:
        picked = node.all_input_nodes
        spell_as(node, _by_weight, x, weights, index, derived(index, _routes, len(value_of(weights))), *letters)
        while picked:
            if not (unread := picked.pop()).users and unread.op == "call_function":
                picked += unread.all_input_nodes
                unread.graph.erase_node(unread)
    return bool(products)


def _products(program: ExportedProgram, policy: Policy) -> Iterator[_Product]:
    constants = None
    for node in calls_in(program):
        for side, (picked, x) in enumerate(_factors(node)):
            pick, is_turned = _behind_transposes(picked)
            weights, index = _weights_and_index(pick)
            if weights and index and (letters := _letters(node, side, is_turned)):
                constants = constants or policy.constants(program)
                if weights in constants and index not in constants and not counted_symbols(value_of(index)):
                    yield _Product(node, x, weights, index, letters)
                    break


def _factors(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Each factor, and the other."""
    if node.target not in (aten.einsum.default, aten.matmul.default, aten.bmm.default):
        return []
    factors: Any = arguments_of(node)["tensors"] if node.target is aten.einsum.default else node.args
    return [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []


def _behind_transposes(node: fx.Node) -> tuple[fx.Node, bool]:
    name, rank = operator_of(node), value_of(node).dim()
    if name == "transpose":
        swaps_matrix = {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1}
    else:
        order = [axis % rank for axis in arguments_of(node)["dims"]] if name == "permute" else None
        swaps_matrix = name == "mT" or order == [*range(rank - 2), rank - 1, rank - 2]
    if not swaps_matrix:
        return node, False
    pick, is_turned = _behind_transposes(node.all_input_nodes[0])
    return pick, not is_turned


def _weights_and_index(pick: fx.Node) -> tuple[fx.Node | None, fx.Node | None]:
    if pick.target not in (aten.index.Tensor, aten.index_select.default) or not is_float(pick):
        return None, None
    given = arguments_of(pick)
    indices, shape = given.get("indices", [given.get("index")]), value_of(given["x"]).shape
    if len(indices) != 1 or given.get("dim") or value_of(indices[0]).dtype not in (torch.int32, torch.int64):
        return None, None
    is_stack = len(shape) == 3 == value_of(pick).dim() - value_of(indices[0]).dim() + 1
    is_fixed = all(isinstance(size, int) for size in shape)
    is_worth_it = is_stack and is_fixed and shape[0] <= _MOST_WEIGHTS and shape[1] * shape[2] >= _FEWEST_ELEMENTS
    return (given["x"], indices[0]) if is_worth_it else (None, None)


def _letters(node: fx.Node, side: int, is_turned: bool) -> tuple[str, str, str] | None:
    """None unless it sums over just one axis of the matrices, and the index's axes are the longer ones."""
    factors = [value_of(factor) for factor, _ in _factors(node)]
    operands, arrow, result = _equation(node, *(factor.dim() for factor in factors)).partition("->")
    own, other = operands.split(",")[:: -1 if side else 1]
    if not arrow or "." in operands or any(len(set(each)) < len(each) for each in (own, other)):
        return None
    summed, kept = sorted(own[-2:], key=result.__contains__)
    if summed in result or summed not in other or kept not in result or kept in other:
        return None
    sizes = dict(zip(other, factors[1 - side].shape, strict=True))
    pairs = [(size, sizes[x]) for x, size in zip(own, factors[side].shape, strict=True) if x in sizes]
    is_broadcast = any(str(ours) == "1" != str(theirs) for ours, theirs in pairs) or str(sizes[summed]) == "1"
    return None if is_broadcast else (other, own[:-2] + own[-2:][:: -1 if is_turned else 1], result)


def _equation(node: fx.Node, left_rank: int, right_rank: int) -> str:
    if node.target is aten.einsum.default:
        return arguments_of(node)["equation"].replace(" ", "")
    batch = string.ascii_uppercase[: max(left_rank, right_rank, 2) - 2]
    rows, columns = "i" * (left_rank > 1), "k" * (right_rank > 1)
    left, right = (batch + rows + "j")[-left_rank:], (batch + "j" + columns)[-right_rank:]
    return f"{left},{right}->{batch}{rows}{columns}"


def _routes(index: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
    """The rows that pick each weight, and where each row lies once they are joined in that order."""
    chosen = from_the_start(index.flatten().long(), count)
    hits, rows = chosen == torch.arange(count)[:, None], chosen.shape[0]
    places = hits.flatten().cumsum(0).index_select(0, chosen * rows + torch.arange(rows)) - 1
    return [true_positions(hits[number]) for number in range(count)], places


def _by_weight(
    x: Tensor,
    weights: Tensor,
    index: Tensor,
    routes: tuple[Sequence[Tensor], Tensor],
    of_x: str,
    of_weights: str,
    of_result: str,
) -> Tensor:
    of_index, (summed, kept) = of_weights[:-2], sorted(of_weights[-2:], key=of_result.__contains__)
    free = "".join(letter for letter in of_x if letter not in of_weights)
    order = of_index + free + summed
    x = x.permute([of_x.index(letter) for letter in order if letter in of_x])
    x = x[tuple(slice(None) if letter in of_x else None for letter in order)]
    inner = x.shape[len(of_index) :]
    rows = x.expand(*index.shape, *inner).reshape(math.prod(index.shape), *inner).contiguous()
    parts = [
        torch.nn.functional.linear(rows.index_select(0, own), weight if of_weights[-1] == summed else weight.t())
        for own, weight in zip(routes[0], (weights[number] for number in range(len(weights))), strict=True)
    ]
    results = torch.cat(parts).index_select(0, routes[1]).view(*index.shape, *inner[:-1], parts[0].shape[-1])
    return torch.einsum(f"{of_index}{free}{kept}->{of_result}", results).contiguous()
