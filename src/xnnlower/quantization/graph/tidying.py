"""Brings a float model into the form that the quantizer reads: linears, no batch norms, and few writes in place."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_weights

from xnnlower.backend.reading.calls import arguments_of, is_item, operator_of, target_of
from xnnlower.loading.programs import flat_module
from xnnlower.loading.state import written_buffers
from xnnlower.quantization.graph.stored import add_buffer, stored_value

aten = torch.ops.aten

_PRODUCTS = (aten.addmm.default, aten.mm.default, aten.matmul.default)
_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "convolution")
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_OUT_OF_PLACE = {
    aten.relu_.default: aten.relu.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.silu_.default: aten.silu.default,
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
}


def tidy_module(program: ExportedProgram) -> fx.GraphModule:
    # Code under `torch.no_grad()` is a graph of its own, and a rounded copy would miss a write through a view.
    if any(node.target is _GRAD_MODE or _writes_shared_result(node) for node in program.graph.nodes):
        program = program.run_decompositions({})
    module, written = flat_module(program), written_buffers(program)
    for node in module.graph.find_nodes(op="get_attr"):
        node.meta["is_state"] = node.target in written
    spell_products_as_linears(module)
    _store_computed_weights(module)
    for node in list(module.graph.nodes):
        if node.target in _OUT_OF_PLACE and _writes_unseen(node):
            node.target = _OUT_OF_PLACE[node.target]
        elif operator_of(node) in _BATCH_NORMS:
            _fold_batch_norm(module, node)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def spell_products_as_linears(module: fx.GraphModule) -> None:
    """GPT-2's layers call addmm, as do those of a program that was saved after decomposition."""
    for node in list(module.graph.nodes):
        if node.target not in _PRODUCTS or node.kwargs:
            continue
        *bias, source, weight = node.args
        matrix = stored_value(module, weight)
        is_matrix = isinstance(matrix, torch.Tensor) and matrix.dim() == 2 and matrix.dtype is torch.float32
        if not is_matrix or any(addend.op != "get_attr" or addend.meta["val"].dim() != 1 for addend in bias):
            continue
        with module.graph.inserting_before(node):
            transposed = add_buffer(module, f"{node.name}_weight", matrix.detach().T.contiguous())
        transposed.meta["val"] = weight.meta["val"].T
        node.target, node.args = aten.linear.default, (source, transposed, *bias)
    module.graph.eliminate_dead_code()
    module.recompile()


def is_convolution(node: fx.Node) -> bool:
    return operator_of(node) in _CONVOLUTIONS


def is_transposed(node: fx.Node) -> bool:
    return "transpose" in operator_of(node) or bool(arguments_of(node).get("transposed"))


def set_operands(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    """Those of a linear or convolution."""
    node.args = (x, weight, bias, *node.args[3:])
    node.kwargs = {name: value for name, value in node.kwargs.items() if name != "bias"}


def _store_computed_weights(module: fx.GraphModule) -> None:
    """Such as those under `weight_norm`, which depend on nothing but stored tensors."""

    def value(node: fx.Node) -> Any:
        if node.op == "get_attr":
            return stored_value(module, node).detach()
        function: Any = node.target
        return function(*fx.node.map_arg(node.args, value), **fx.node.map_arg(node.kwargs, value))

    fixed = {node for node in module.graph.find_nodes(op="get_attr") if torch.is_tensor(stored_value(module, node))}
    for node in list(module.graph.nodes):
        if (is_item(node) or target_of(node)) and not node.is_impure() and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        elif operator_of(node) == "linear" or is_convolution(node):
            for operand in node.all_input_nodes[1:]:
                if operand in fixed and stored_value(module, operand) is None:
                    with module.graph.inserting_before(operand):
                        operand.replace_all_uses_with(stored := add_buffer(module, operand.name, value(operand)))
                    fixed.add(stored)


def _is_alias(node: fx.Node) -> bool:
    target = target_of(node.all_input_nodes[0] if is_item(node) else node)
    return target is not None and any(result.alias_info for result in target._schema.returns)


def _writes_unseen(node: fx.Node) -> bool:
    """Whether nothing else reads the tensor that the node changes."""
    source = node.all_input_nodes[0]
    is_fresh = not _is_alias(source) or (source.target in _OUT_OF_PLACE and _writes_unseen(source))
    is_alone = source.op == "call_function" and len(source.users) == 1
    return is_fresh and is_alone and source.meta["val"].dtype == node.meta["val"].dtype


def _writes_shared_result(node: fx.Node) -> bool:
    target = target_of(node)
    if not target or not target._schema.is_mutable or (target in _OUT_OF_PLACE and _writes_unseen(node)):
        return False
    while _is_alias(node):
        node = node.all_input_nodes[0]
    return node.op != "placeholder"


def _fold_batch_norm(module: fx.GraphModule, norm: fx.Node) -> None:
    arguments = arguments_of(norm)
    layer, results = arguments["x"], [user for user in norm.users if is_item(user) and user.users] or [norm]
    if not is_convolution(layer) or len(layer.users) > 1 or arguments.get("training") or len(results) > 1:
        return
    own = arguments_of(layer)
    names = "running_mean", "running_var", "weight", "bias"
    operands = [own["weight"], own["bias"], *map(arguments.get, names)]
    values: list[Any] = [operand and stored_value(module, operand) for operand in operands]
    if any(operand and value is None for operand, value in zip(operands, values, strict=True)):
        return
    weight, bias, mean, variance, scale, shift = values
    if weight.dtype is not torch.float32 or (is_transposed(layer) and own["groups"] > 1):
        return
    weight, bias = fuse_conv_bn_weights(
        weight, bias, mean, variance, arguments["eps"], scale, shift, is_transposed(layer)
    )
    with module.graph.inserting_before(layer):
        stored = (add_buffer(module, f"{layer.name}_{n}", x.detach()) for n, x in (("weight", weight), ("bias", bias)))
        set_operands(layer, own["x"], *stored)
    results[0].replace_all_uses_with(layer)
    for node in [*norm.users, norm]:
        module.graph.erase_node(node)
