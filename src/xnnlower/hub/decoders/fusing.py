"""Spells quantized linears, norms and rotary positions as one node each. Any other spelling of them stays as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from xnnlower.backend.operators.decoders import NORMALIZED, ROTATED, ROUNDED_LINEAR, SCALED
from xnnlower.backend.reading.calls import arguments_of, operator_of, value_of
from xnnlower.quantization.graph.routed import routed_linear
from xnnlower.quantization.graph.stored import add_buffer, call_like, operands, stored_value, stored_vector
from xnnlower.quantization.rounding import operators
from xnnlower.quantization.rounding.conditioning import mixed

aten = torch.ops.aten

_LEAST_EPSILON = 1e-30
_LINEARS = (aten.linear.default, routed_linear)


def fuse_steps(module: fx.GraphModule) -> None:
    scaled: dict[object, fx.Node] = {}
    tables: dict[object, fx.Node] = {}

    def table(reader: fx.Node, function: Callable[[torch.Tensor], torch.Tensor], source: fx.Node) -> fx.Node:
        # Each layer adds the axis of the heads for itself.
        if (key := (function, source.args if source.target is aten.unsqueeze.default else source)) not in tables:
            tables[key] = call_like(reader, function, source)
            tables[key].meta["val"] = function(value_of(source))
        return tables[key]

    for node in list(module.graph.nodes):
        with module.graph.inserting_before(node):
            if node.target in _LINEARS and (rounded := operands(node)[0]).target is operators.rounded_rows:
                x, gains, mixer = operands(rounded.args[0])
                if (x, gains.target) not in scaled:  # The two parts of a layer that was split have the same input.
                    scaled[x, gains.target] = _scaled(module, node, x, stored_value(module, gains))
                if node.target is routed_linear:
                    rows = call_like(node, mixed, scaled[x, gains.target], mixer)
                    node.update_arg(0, call_like(node, operators.rounded_rows, rows))
                else:
                    node.target, node.args = ROUNDED_LINEAR, (scaled[x, gains.target], *node.args[1:], mixer)
            elif node.target is aten.mul.Tensor and (epsilon := _norm_epsilon(*operands(node))):
                node.target, node.args = NORMALIZED, (node.args[0], epsilon)
            elif node.target is aten.add.Tensor and not node.kwargs and (rotation := _rotation(*operands(node))):
                x, cosines, sines = rotation
                node.target = _rotated
                node.args = x, table(node, _by_token, cosines), table(node, _signed_by_token, sines)
    for node in module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if weighted := _weighted_norm(module, node):
            node.target, node.args = SCALED, weighted


def _weighted_norm(module: fx.GraphModule, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The norm and its stored weight, if the node is their product."""
    for weight, norm in (operands(node), operands(node)[::-1]) if node.target is aten.mul.Tensor else ():
        if getattr(norm, "target", None) is NORMALIZED and isinstance(weight, fx.Node):
            return (norm, weight) if stored_vector(module, weight) is not None else None
    return None


def _scaled(module: fx.GraphModule, reader: fx.Node, x: fx.Node, gains: torch.Tensor) -> fx.Node:
    """A norm's weight joins the gains."""
    value = value_of(x)
    if weighted := _weighted_norm(module, x):
        x, gains = weighted[0], gains * stored_value(module, weighted[1]).detach()
    result = call_like(reader, SCALED, x, add_buffer(module, f"{reader.name}_gains", gains))
    result.meta["val"] = value
    return result


def _by_token(x: torch.Tensor) -> torch.Tensor:
    """Tokens before heads, as a linear leaves them. All layers then read the tables as they lie."""
    return x.transpose(-3, -2).contiguous()


def _signed_by_token(sines: torch.Tensor) -> torch.Tensor:
    return _by_token(sines * torch.tensor([-1.0, 1.0]).repeat_interleave(sines.shape[-1] // 2))


def _rotated(x: torch.Tensor, cosines: torch.Tensor, signed_sines: torch.Tensor) -> torch.Tensor:
    return ROTATED(x.transpose(-3, -2), cosines, signed_sines).transpose(-3, -2)


def _call(node: Any, operator: str, **expected: Any) -> dict[str, Any]:
    """Its arguments, if it is such a call. Otherwise none."""
    given = arguments_of(node) if isinstance(node, fx.Node) and operator_of(node) == operator else {}
    return given if all(given.get(name) == value for name, value in expected.items()) else {}


def _norm_epsilon(x: Any, factor: Any) -> float | None:
    shifted = _call((_call(factor, "rsqrt") or _call(factor, "pow", exponent=-0.5)).get("x"), "add", alpha=1)
    mean = _call(shifted.get("x"), "mean", dim=[-1], keepdim=True, dtype=None)
    is_norm = _call(mean.get("x"), "pow", x=x, exponent=2) and isinstance(shifted["other"], float)
    return shifted["other"] if is_norm and shifted["other"] >= _LEAST_EPSILON else None


def _rotation(straight: Any, crossed: Any) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """The operands of x * cosines + cat(-second half, first half) * sines."""
    plain, turned = _call(straight, "mul"), _call(crossed, "mul")
    halves = _call(turned.get("x"), "cat", dim=-1).get("tensors", ())
    if not plain or len(halves) != 2 or not all(isinstance(each["other"], fx.Node) for each in (plain, turned)):
        return None
    x, shape = plain["x"], value_of(plain["x"]).shape
    along = {"x": x, "dim": len(shape) - 1, "step": 1}
    second = _call(_call(halves[0], "neg").get("x"), "slice", **along, start=shape[-1] // 2, end=2**63 - 1)
    first = _call(halves[1], "slice", **along, start=0, end=shape[-1] // 2)
    fits = shape[-1] % 2 == 0 and value_of(turned["other"]).shape[-1] == shape[-1]
    keeps_shape = all(str(value_of(each).shape) == str(shape) for each in (straight, crossed))
    has_heads = all(value_of(each["other"]).dim() >= 3 for each in (plain, turned))
    return (x, plain["other"], turned["other"]) if first and second and fits and keeps_shape and has_heads else None
