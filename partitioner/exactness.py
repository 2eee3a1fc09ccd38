"""Which values must have eager's very bits, because a step function would magnify an error in the last one.

The demand starts at a step, inside or outside the delegates, and flows back through the arithmetic before it. It costs
an operator its place in the delegate only if XNNPACK approximates that operator, and its operands could be exact. What
has passed learned weights or a norm cannot be: there no two kernels agree in the last bit.
"""

import enum
import math
from collections.abc import Container

import torch
from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.bodies import bodies_of
from xnnlower.backend.reading.calls import arguments_of, is_item, name_of, operator_of, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.reading.facts import facts_of


class Demand(enum.IntEnum):
    NONE = 0
    TIES = 1  # Equal values must stay equal. Any function keeps that, but a sum of rounded terms does not.
    BITS = 2


_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_ROUNDINGS = {"floor", "ceil", "trunc", "round", "sign", "floor_divide"}
# The last four are steep at the edge of their domain, and NaN beyond it.
_STEPS = {*_ROUNDINGS, "remainder", "fmod", "histc", "acos", "asin", "acosh", "atanh"}
_ORDERINGS = {"argmax", "argmin", "argsort", "sort", "topk", "kthvalue", "median", "mode", "cummax", "cummin"}
_END_AT_ZERO = {"sqrt", "rsqrt", "log", "log2", "log10", "pow"}
# Their results take values that the model spells out, whatever came before.
_FRESH_VALUES = {*_ROUNDINGS, "clamp", "hardtanh", "where"}


def exactness(
    graph: fx.Graph, constants: Constants, caller: fx.Node | None
) -> tuple[set[fx.Node], dict[fx.Node, Unsupported]]:
    """The nodes to lower exactly, and those to decline. `caller` is the branch or loop that the graph is a body of."""
    noisy = _noisy(graph, constants)
    demands: dict[fx.Node, tuple[Demand, fx.Node]] = {}
    if caller and facts_of(caller).exact:
        demands = dict.fromkeys(graph.output_node().all_input_nodes, (Demand.BITS, caller))
    exact, declined = set(), {}
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node in constants or has_trait(node, Trait.NOISY | Trait.QUANTIZATION):
            continue
        demand, step = demands.get(node, (Demand.NONE, node))
        if demand and _is_approximated(node):
            if demand is Demand.BITS and node not in noisy:
                declined[node] = Unsupported(
                    f"XNNPACK approximates it, and {name_of(step)} would magnify an error in the last bit",
                    "Nothing, unless it is slow: it runs outside so that the result is eager's.",
                )
            else:
                demand = Demand.NONE
        # A step inside a branch asks for exact operands. Only in a scan do the results become operands again.
        own = _own_demand(node)
        if demand or (own and (not bodies_of(node) or node.target is torch.ops.higher_order.scan)):
            exact.add(node)
        if own > demand:
            demand, step = own, node
        if demand and not (node in noisy and has_trait(node, Trait.WEIGHTED)):
            for source in filter(_is_float, node.all_input_nodes):
                if demand > demands.get(source, (Demand.NONE,))[0]:
                    demands[source] = demand, step
    return exact, declined


def _own_demand(node: fx.Node) -> Demand:
    name = operator_of(node)
    if bodies := bodies_of(node):
        return max(_own_demand(inner) for body in bodies for inner in body.graph.nodes)
    if not name or not any(map(_is_float, node.all_input_nodes)):
        return Demand.NONE
    arguments = arguments_of(node)
    if name in ("isnan", "isinf") or (name in _COMPARISONS and arguments["other"] in (math.inf, -math.inf)):
        return Demand.NONE
    if name in _ORDERINGS:
        return Demand.TIES
    if len(results := tensors_of(node)) > 1 and results[-1].dtype == torch.int64:
        return Demand.TIES if any(user.users and not _is_float(user) for user in node.users) else Demand.NONE
    if name in _END_AT_ZERO and arguments.get("exponent", 0.5) not in range(-64, 65):
        # As in sqrt(1 - cos**2), where rounding decides between zero and NaN.
        is_difference = isinstance(x := arguments["x"], fx.Node) and operator_of(x) in ("sub", "rsub")
        return Demand.BITS if is_difference else Demand.NONE
    leaves_floats = any(not (result.is_floating_point() or result.is_complex()) for result in results)
    reads_values = not name.endswith("_like")
    is_step = name in _STEPS or arguments.get("rounding_mode") or (leaves_floats and reads_values)
    return Demand.BITS if is_step else Demand.NONE


def _is_approximated(node: fx.Node) -> bool:
    return (
        has_trait(node, Trait.APPROXIMATED)
        and not is_item(node)
        and arguments_of(node).get("exponent") not in range(-64, 65)
    )


def _noisy(graph: fx.Graph, constants: Constants) -> set[fx.Node]:
    learned = set(filter(constants.is_parameter, graph.nodes))
    noisy: set[fx.Node] = set()
    for node in filter(_is_float, graph.nodes):
        if node in constants:
            if _reads(node, learned):
                learned.add(node)
        elif (
            has_trait(node, Trait.NOISY | Trait.QUANTIZATION)
            or (has_trait(node, Trait.WEIGHTED) and _reads(node, learned))
            or (_reads(node, noisy) and operator_of(node) not in _FRESH_VALUES)
        ):
            noisy.add(node)
    return noisy


def _reads(node: fx.Node, among: Container[fx.Node]) -> bool:
    return any(source in among for source in node.all_input_nodes)


def _is_float(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_of(node))
