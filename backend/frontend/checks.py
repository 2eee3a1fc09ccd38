"""Whether an op config accepts a node. What holds for every operator is checked here, once."""

import torch
from torch import fx

from xnnlower.backend.context import Context, Options
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir.sizes import shape_of
from xnnlower.backend.operators.registry import INDICES_UNUSED, Call, OpConfig, Trait, aten, config_of
from xnnlower.backend.reading.calls import defaults_of, target_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

_INTEGERS = (torch.int8, torch.uint8, torch.int32)
_INTEGER_WORK = "Nothing, if it prepares indices or masks: integer work runs ahead of the delegate."
_ADVICE = {
    torch.float64: "Convert the model and its inputs to float32.",
    torch.bfloat16: "Pass enable_bf16=True, or convert the model to float16 or float32.",
}
_TRAINING = ("_native_batch_norm_legit_functional", "native_dropout", "bernoulli")


def check(node: fx.Node, constants: Constants, context: Context) -> None:
    """Raises Unsupported with the first reason to refuse the node."""
    config, target = config_of(node), target_of(node)
    if config is None or target is None:
        raise _unknown(node)
    call = Call(node, constants)
    _check_types(call, config, context.options)
    for constraint in config.constraints:
        if not constraint.holds(call):
            raise Unsupported(constraint.reason, constraint.advice)
    gives_indices = config.traits & Trait.INDEX_RESULT and (
        len(tensors_of(node)) == 1 or not INDICES_UNUSED.holds(call)
    )
    # A file that names no runtime may meet any.
    if gives_indices and not (context.target.runtime and context.target.has_runtime("1.4.1")):
        raise Unsupported("ExecuTorch 1.1 crashes on a delegate's int64 result", 'Pass runtime="1.4.1" or later.')
    defaults = defaults_of(target)
    for name, given in call.arguments.items():
        if name not in config.parameters and name not in config.ignored and given != defaults.get(name):
            raise Unsupported(f"{name}={given} is not supported", f"Leave {name} at its default.")


def _unknown(node: fx.Node) -> Unsupported:
    target = target_of(node)
    if target is None:
        return Unsupported("control flow and other higher-order operators stay outside, with their bodies")
    if target._opname in _TRAINING:
        return Unsupported("the model was exported in training mode", "Call model.eval() before exporting.")
    if target is aten.embedding.default or not any(result.is_floating_point() for result in tensors_of(node)):
        return Unsupported("XNNPACK does no integer or index work", _INTEGER_WORK)
    return Unsupported(
        "XNNPACK has no node for this operator, and xnnlower no composition", "Rewrite it with other operators."
    )


def _check_types(call: Call, config: OpConfig, options: Options) -> None:
    floats = {torch.float32, torch.float16, *([torch.bfloat16] if options.enable_bf16 else [])}
    results = tensors_of(call.node) if config.traits & Trait.MOVES else tensors_of(call.node)[:1]
    operands = [source for source in call.node.all_input_nodes if isinstance(value_of(source), torch.Tensor)]
    if any(0 in shape_of(tensor) for tensor in [*results, *map(value_of, operands)]):
        raise Unsupported("a tensor is empty")
    readable = {*floats, torch.bool, *(_INTEGERS if config.traits & Trait.READS_INTEGERS else ())}
    writable = {*floats, *([torch.bool] if config.traits & (Trait.BOOL_RESULT | Trait.MOVES) else [])}
    writable |= {torch.int64} if config.traits & Trait.INDEX_RESULT else set()
    wrong = [result.dtype for result in results if result.dtype not in writable]
    for source in operands:
        value = value_of(source)
        if value.is_complex() or not (source in call.constants or value.dtype in readable):
            wrong.append(value.dtype)
    if config.traits & Trait.QUANTIZATION:
        wrong = [dtype for dtype in wrong if dtype == torch.bfloat16]
    if wrong:
        raise Unsupported(f"it works on {wrong[0]}", _ADVICE.get(wrong[0], _INTEGER_WORK))
