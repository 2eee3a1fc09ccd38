"""Activation functions."""

import math

from xnnlower.backend.builder import products
from xnnlower.backend.builder.elementwise import add, binary, clamp, divide, multiply, scaled, subtract, unary
from xnnlower.backend.builder.logic import is_positive, select
from xnnlower.backend.builder.movement import narrow
from xnnlower.backend.builder.reductions import greatest, total
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.arguments import axis_of, per_channel
from xnnlower.backend.operators.arithmetic import log1p
from xnnlower.backend.operators.registry import Constraint, Trait, aten, lowers
from xnnlower.serialization.graph import Elu, LeakyRelu, Op

WHOLE = Trait.PRESERVED | Trait.NATIVE_HALF
CLAMP = Trait.CLAMPS | Trait.NATIVE_HALF | Trait.ON_INTEGERS
# From here on, log(1 + exp(x)) is x in float32.
_SOFTPLUS_SATURATION = 15

lowers(aten.relu.default, traits=CLAMP)(lambda x: clamp(x, low=0))
lowers(aten.hardtanh.default, traits=CLAMP | Trait.FRESH)(lambda x, min_val, max_val: clamp(x, min_val, max_val))
lowers(aten.silu.default, traits=WHOLE | Trait.NOISY)(lambda x: multiply(x, unary(Op.Sigmoid, x)))


@lowers(aten.hardswish.default, traits=WHOLE | Trait.EXACT)
def hardswish(x: Tensor, exact: bool) -> Tensor:
    return divide(multiply(x, clamp(add(x, 3.0), 0, 6)), 6.0) if exact else unary(Op.Hardswish, x)


@lowers(aten.hardsigmoid.default, traits=WHOLE | Trait.EXACT)
def hardsigmoid(x: Tensor, exact: bool) -> Tensor:
    return divide(clamp(add(x, 3.0), 0, 6), 6.0) if exact else clamp(add(multiply(x, 1 / 6), 0.5), 0, 1)


@lowers(aten.leaky_relu.default, traits=Trait.NATIVE_HALF | Trait.EXACT)
def leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    if 2**-14 <= abs(negative_slope) <= 2**14:
        return unary(Op.LeakyReLU, x, LeakyRelu(negative_slope))
    return binary(Op.PReLU, x, negative_slope)


@lowers(aten.prelu.default, traits=WHOLE | Trait.EXACT)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    shared = all(size == 1 for size in weight.shape)
    return binary(Op.PReLU, x, weight.reshape(()) if shared else per_channel(weight, x))


_POSITIVE_INPUT_SCALE = Constraint(
    "input_scale is positive", lambda call: call.arguments["input_scale"] > 0, "input_scale is not positive"
)


@lowers(aten.elu.default, traits=Trait.NATIVE_HALF | Trait.NOISY, constraints=[_POSITIVE_INPUT_SCALE])
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale == 1 and 2**-14 <= alpha <= 2**14:
        return scaled(unary(Op.ELU, x, Elu(alpha)), scale)
    negative = unary(Op.ELU, scaled(clamp(x, high=0), input_scale), Elu(1.0))
    return add(scaled(clamp(x, low=0), scale), scaled(negative, alpha * scale))


@lowers(aten.gelu.default, traits=Trait.NOISY)
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return unary(Op.Gelu, x)
    # (1 + tanh(u)) / 2 is sigmoid(2u). The runtime has a node for this form only from ExecuTorch 1.6.
    slope = 2 * math.sqrt(2 / math.pi)
    doubled = multiply(add(multiply(unary(Op.Square, x), 0.044715 * slope), slope), x)
    return multiply(unary(Op.Sigmoid, doubled), x)


def _smooth_relu(x: Tensor) -> Tensor:
    return add(clamp(x, low=0), log1p(unary(Op.Exp, unary(Op.Negate, unary(Op.Abs, x)))))


_NONZERO_BETA = Constraint("beta is not zero", lambda call: call.arguments["beta"] != 0, "beta is zero")


@lowers(aten.softplus.default, traits=Trait.PRESERVED | Trait.NOISY, constraints=[_NONZERO_BETA])
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    steep = scaled(x, beta)
    smooth = scaled(_smooth_relu(steep), 1 / beta)
    return smooth if threshold >= _SOFTPLUS_SATURATION else select(is_positive(subtract(steep, threshold)), x, smooth)


@lowers(aten.mish.default, traits=Trait.PRESERVED | Trait.NOISY)
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2).
    e = unary(Op.Exp, clamp(x, high=20))
    n = multiply(add(e, 2.0), e)
    return multiply(binary(Op.Div, n, add(n, 2.0)), x)


@lowers(aten.glu.default, traits=WHOLE | Trait.NOISY)
def glu(x: Tensor, dim: int) -> Tensor:
    axis = axis_of(x, dim)
    half = x.shape[axis] // 2
    return multiply(narrow(x, axis, 0, half), unary(Op.Sigmoid, narrow(x, axis, half, half)))


@lowers(aten._softmax.default, ignored=["half_to_float"])
def softmax(x: Tensor, dim: int) -> Tensor:
    return products.softmax(x, axis_of(x, dim)) if x.rank else add(multiply(x, 0.0), 1.0)


@lowers(aten._log_softmax.default, ignored=["half_to_float"])
def log_softmax(x: Tensor, dim: int) -> Tensor:
    axes = [axis_of(x, dim)] if x.rank else []
    shifted = subtract(x, greatest(x, axes))
    return subtract(shifted, unary(Op.Log, total(unary(Op.Exp, shifted), axes)))
