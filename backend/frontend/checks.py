"""Whether an op config accepts a node. What holds for every operator is checked here, once."""

import torch
from torch import fx

from xnnlower.backend.context import Options
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.facts import facts_of
from xnnlower.backend.ir.sizes import shape_of
from xnnlower.backend.operators.boxes import MOST_CANDIDATES
from xnnlower.backend.operators.registry import Call, OpConfig, Trait, aten, config_of
from xnnlower.backend.reading.calls import defaults_of, target_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

_INTEGER_WORK = "Nothing, if it prepares indices or masks: integer work runs ahead of the delegate."
_ADVICE = {
    torch.float64: "Convert the model and its inputs to float32.",
    torch.bfloat16: "Pass enable_bf16=True, or convert the model to float16 or float32.",
}
_TRAINING = ("_native_batch_norm_legit_functional", "native_dropout", "bernoulli")


def check(node: fx.Node, constants: Constants, options: Options) -> None:
    """Raises Unsupported with the first reason to refuse the node."""
    if (config := config_of(node)) is None:
        raise _unknown(node)
    call = Call(node, constants)
    _check_types(call, config, options)
    check_arguments(call, config)


def check_arguments(call: Call, config: OpConfig) -> None:
    for constraint in config.constraints:
        if not constraint.holds(call):
            raise Unsupported(constraint.reason, constraint.advice)
    target = target_of(call.node)
    assert target is not None
    defaults = defaults_of(target)
    for name, given in call.arguments.items():
        if name not in config.parameters and name not in config.ignored and given != defaults.get(name):
            raise Unsupported(f"{name}={given} is not supported", f"Leave {name} at its default.")


def _unknown(node: fx.Node) -> Unsupported:
    target = target_of(node)
    if target is None:
        return Unsupported("control flow runs outside, and calls the delegates in its bodies", "Nothing.")
    if target._opname in _TRAINING:
        return Unsupported("the model was exported in training mode", "Call model.eval() before exporting.")
    if target.name() == "torchvision::nms":
        reason = f"only up to {MOST_CANDIDATES:,} float32 boxes are suppressed, and only by to_edge_transform_and_lower"
        return Unsupported(reason, "Take the best boxes with topk first.")
    if target is aten.embedding.default or not any(result.is_floating_point() for result in tensors_of(node)):
        return Unsupported("XNNPACK has no node for this integer or index work", _INTEGER_WORK)
    return Unsupported(
        "XNNPACK has no node for this operator, and xnnlower no composition", "Rewrite it with other operators."
    )


def _check_types(call: Call, config: OpConfig, options: Options) -> None:
    floats = {torch.float32, torch.float16, *([torch.bfloat16] if options.enable_bf16 else [])}
    results = tensors_of(call.node) if config.traits & Trait.MOVES else tensors_of(call.node)[:1]
    operands = [source for source in call.node.all_input_nodes if isinstance(value_of(source), torch.Tensor)]
    if any(0 in shape_of(tensor) for tensor in [*results, *map(value_of, operands)]):
        raise Unsupported("a tensor is empty")
    readable = {*floats, torch.bool, torch.int8, torch.uint8, *[torch.int32] * (Trait.READS_INTEGERS in config.traits)}
    writable = {*floats, *([torch.bool] if config.traits & (Trait.BOOL_RESULT | Trait.MOVES) else [])}
    writable |= {results[0].dtype} if facts_of(call.node).whole else set()
    wrong = [result.dtype for result in results if result.dtype not in writable]
    for source in operands:
        value = value_of(source)
        if value.is_complex() or not (source in call.constants or value.dtype in readable or facts_of(source).whole):
            wrong.append(value.dtype)
    if config.traits & Trait.QUANTIZATION:
        wrong = [dtype for dtype in wrong if dtype == torch.bfloat16]
    if wrong:
        raise Unsupported(f"it works on {wrong[0]}", _ADVICE.get(wrong[0], _INTEGER_WORK))
