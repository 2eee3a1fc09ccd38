"""Which values may hold NaN or infinity. A delegate works that out for its own nodes, but not for its inputs."""

import math

import torch
from torch import fx

from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.bodies import bodies_of
from xnnlower.backend.reading.calls import arguments_of, is_item, operator_of, tensors_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.backend.reading.facts import facts_of

_LOOKUPS = {"embedding", "embedding_byte", "index", "index_select", "gather", "index_put", "scatter", "topk", "sort"}
# These give finite results for finite operands, short of overflow. Any operator that is not listed might not.
_FINITE = {
    *_LOOKUPS,
    *("add", "sub", "rsub", "mul", "neg", "abs", "clamp", "where", "minimum", "maximum", "floor", "ceil", "round"),
    *("sum", "mean", "cumsum", "amax", "amin", "max", "min", "tanh", "sigmoid", "sin", "cos", "erf", "atan"),
    *("_to_copy", "_to_dim_order_copy", "copy", "arange", "scalar_tensor", "leaky_relu", "stored_weight"),
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa"),
}
_FINITE_TRAITS = Trait.MOVES | Trait.WEIGHTED | Trait.CLAMPS | Trait.NOISY


def suspects(graph: fx.Graph, constants: Constants, caller: fx.Node | None) -> set[fx.Node]:
    """`caller` is the branch or loop that the graph is a body of."""
    nodes = list(graph.nodes)
    # A model that looks for NaN expects some, also in its inputs.
    expects_nan = any(map(_tests_for_nan, nodes))
    if caller:
        feeds_itself = caller.target is torch.ops.higher_order.scan
        expects_nan |= feeds_itself or any(facts_of(operand).suspect for operand in caller.all_input_nodes)
    found: set[fx.Node] = set()
    for node in nodes:
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_of(node)):
            continue
        if node.op == "placeholder":
            is_suspect = expects_nan
        else:
            is_suspect = any(source in found for source in node.all_input_nodes) or _may_start_it(node, constants)
        if is_suspect:
            found.add(node)
    return found


def _tests_for_nan(node: fx.Node) -> bool:
    name = operator_of(node)
    compares_itself = name in ("eq", "ne") and arguments_of(node)["x"] is arguments_of(node)["other"]
    in_a_body = any(_tests_for_nan(inner) for body in bodies_of(node) for inner in body.graph.nodes)
    return compares_itself or in_a_body or name in ("isnan", "isinf")


def _may_start_it(node: fx.Node, constants: Constants) -> bool:
    if is_item(node) or has_trait(node, Trait.QUANTIZATION):
        return False
    if not (name := operator_of(node)):
        return True
    arguments = arguments_of(node)
    if any(isinstance(given, float) and not math.isfinite(given) for given in arguments.values()):
        return True
    if name == "div":
        return (
            arguments["other"] not in constants if isinstance(arguments["other"], fx.Node) else not arguments["other"]
        )
    if name == "pow":
        return not isinstance(arguments["exponent"], int | float) or arguments["exponent"] not in range(65)
    if name == "where":
        # A stored mask value cannot be read yet.
        return any(arguments[branch] in constants for branch in ("x", "other"))
    return not (name in _FINITE or has_trait(node, _FINITE_TRAITS))
