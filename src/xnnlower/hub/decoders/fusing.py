"""Spells quantized linears, norms and rotary positions as one node each. Any other spelling of them stays as it is."""

from typing import Any

import torch
from torch import fx

from xnnlower.backend.operators.decoders import NORMALIZED, ROTATED, ROUNDED_LINEAR, SCALED
from xnnlower.backend.reading.calls import arguments_of, operator_of, value_of
from xnnlower.quantization.graph.stored import add_buffer, call_like, operands, stored_value, stored_vector
from xnnlower.quantization.rounding import operators

aten = torch.ops.aten

_LEAST_EPSILON = 1e-30


def fuse_steps(module: fx.GraphModule) -> None:
    scaled: dict[object, fx.Node] = {}
    signed_sines: dict[object, fx.Node] = {}
    for node in list(module.graph.nodes):
        if node.target is aten.linear.default and (rounded := operands(node)[0]).target is operators.rounded_rows:
            x, gains, mixer = operands(rounded.args[0])
            if (x, gains.target) not in scaled:  # The two parts of a layer that was split have the same input.
                with module.graph.inserting_before(node):
                    scaled[x, gains.target] = _scaled(module, node, x, stored_value(module, gains))
            node.target, node.args = ROUNDED_LINEAR, (scaled[x, gains.target], *node.args[1:], mixer)
        elif node.target is aten.mul.Tensor and (epsilon := _norm_epsilon(*operands(node))):
            node.target, node.args = NORMALIZED, (node.args[0], epsilon)
        elif node.target is aten.add.Tensor and not node.kwargs and (rotation := _rotation(*operands(node))):
            x, cosines, sines = rotation
            # Each layer adds the axis of the heads for itself.
            if (key := sines.args if sines.target is aten.unsqueeze.default else sines) not in signed_sines:
                with module.graph.inserting_before(node):
                    signed_sines[key] = call_like(node, _first_half_negated, sines)
                signed_sines[key].meta["val"] = value_of(sines)
            node.target, node.args = ROTATED, (x, cosines, signed_sines[key])


def _scaled(module: fx.GraphModule, reader: fx.Node, x: fx.Node, gains: torch.Tensor) -> fx.Node:
    """A norm's weight joins the gains."""
    value = value_of(x)
    for weight, other in (operands(x), operands(x)[::-1]) if x.target is aten.mul.Tensor else ():
        own = stored_vector(module, weight) if isinstance(weight, fx.Node) else None
        if own is not None and getattr(other, "target", None) is NORMALIZED:
            x, gains = other, gains * own
            break
    result = call_like(reader, SCALED, x, add_buffer(module, f"{reader.name}_gains", gains))
    result.meta["val"] = value
    return result


def _first_half_negated(sines: torch.Tensor) -> torch.Tensor:
    return sines * torch.tensor([-1.0, 1.0]).repeat_interleave(sines.shape[-1] // 2)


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
    return (x, plain["other"], turned["other"]) if first and second and fits and keeps_shape else None
