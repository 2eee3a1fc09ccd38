"""torchao's int8 linear, which it spells as a product of integers and then scales, as a dynamically quantized linear.

The runtime has no kernel for that product, and XNNPACK keeps the scale that it chooses to itself.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.operators.quantization import torchao_ops
from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, is_item, item_of, operator_of, value_of
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in

DECOMPOSED = ()
_SAME_VALUES = ("view", "_unsafe_view", "reshape", "expand", "clone", "_to_copy", "to")


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(node.target is aten._int_mm.default for node in calls_in(program))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    matches = [match for node in calls_in(program) for match in _scaled_products(node)]
    for result, quantize, weights in matches:
        given = arguments_of(quantize)
        parameters = given["block_size"], given["scale"], given["zero_point"]
        result.target, result.args, result.kwargs = _linear, (quantize, parameters, weights, value_of(result).dtype), {}
    for graph in {result.graph for result, _, _ in matches}:
        # These would keep the integer products alive.
        for assertion in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(assertion)
        graph.eliminate_dead_code()
        assert graph.owning_module is not None
        graph.owning_module.recompile()
    return bool(matches)


def _linear(integers: torch.Tensor, parameters: Any, weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    x = torchao_ops.dequantize_affine(integers, *parameters, torch.int8, output_dtype=dtype)
    return torch.nn.functional.linear(x, weights.t().to(dtype)).reshape(-1, weights.shape[1])


def _scaled_products(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node, fx.Node]]:
    """The node, its quantized input and its weights, if it is their product with the input's quantization undone."""
    has_zero_point = node.target is aten.sub.Tensor
    scaled = _origin(node.all_input_nodes[0]) if has_zero_point else node
    if scaled.target is not aten.mul.Tensor or len(scaled.all_input_nodes) != 2:
        return
    product, scale = map(_origin, scaled.all_input_nodes)
    if not (factors := _integer_factors(product)) or not is_item(scale):
        return
    (quantize, weights), choice = factors, item_of(scale)[0]
    if quantize.target is not torchao_ops.quantize_affine.default or arguments_of(quantize)["scale"] is not scale:
        return
    if choice.target is not torchao_ops.choose_qparams_affine.default:
        return
    if arguments_of(choice)["mapping_type"] != "ASYMMETRIC":
        is_complete = not has_zero_point
    else:
        is_complete = has_zero_point and arguments_of(quantize)["zero_point"] in _factors(node.all_input_nodes[-1])
    if is_complete:
        yield node, quantize, weights


def _integer_factors(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """On some CPUs torchao adds 128 to the input, and takes the weights' sums out of the product again."""
    is_shifted = node.target is aten.sub.Tensor
    product = node.all_input_nodes[0] if is_shifted else node
    if product.target is not aten._int_mm.default:
        return None
    integers, weights = _origin(product.all_input_nodes[0]), product.all_input_nodes[1]
    if not is_shifted:
        return integers, weights
    excess = node.all_input_nodes[-1]
    if (integers.target, excess.target) != (aten.add.Tensor, aten.mul.Tensor) or integers.args[1] != excess.args[1]:
        return None
    sums = excess.all_input_nodes[0]
    is_undone = operator_of(sums) == "sum" and sums.args[:2] == (weights, [0])
    return (_origin(integers.all_input_nodes[0]), weights) if is_undone else None


def _factors(node: fx.Node) -> list[fx.Node]:
    node = _origin(node)
    return [each for x in node.all_input_nodes for each in _factors(x)] if node.target is aten.mul.Tensor else [node]


def _origin(node: fx.Node) -> fx.Node:
    while operator_of(node) in _SAME_VALUES:
        node = node.all_input_nodes[0]
    return node
