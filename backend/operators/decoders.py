"""Operators of our own for the steps that a language model repeats in every layer. Only a delegate can run them.

ExecuTorch traces a program several times, at some 20 ms for each node of a varying size, and spelled in ATen these
would be most of a decoder's nodes. They also get fewer of XNNPACK's nodes this way, each of which costs time per token.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from xnnlower.backend.builder import products
from xnnlower.backend.builder.elementwise import add, affine, as_tensor, clamp, divide, multiply, unary
from xnnlower.backend.builder.movement import concatenate, narrow, static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.operators.registry import Trait, lowers
from xnnlower.serialization.graph import Op

_LARGEST_SQUARE = 1e37
_LIBRARY = torch.library.Library("xnnlower", "FRAGMENT")


def _defined(name: str, parameters: str, shape: Callable[..., Sequence[Any]]) -> OpOverload:
    _LIBRARY.define(f"{name}(Tensor x, {parameters}) -> Tensor")
    torch.library.register_fake(f"xnnlower::{name}", lambda x, *rest: x.new_empty(shape(x, *rest)), lib=_LIBRARY)
    return getattr(torch.ops.xnnlower, name).default


ROUNDED_LINEAR = _defined(
    "rounded_linear",
    "Tensor weight, Tensor? bias, Tensor? mixer",
    lambda x, weight, *_: (*x.shape[:-1], weight.shape[0]),
)
ATTEND_IN_CACHE = _defined(
    "attend_in_cache",
    "Tensor[] keys, Tensor[] values, Tensor mask, float cap, Tensor? sinks",
    lambda x, keys, values, *_: (*x.shape[:-1], values[0].shape[-1]),
)
NORMALIZED = _defined("normalized", "float epsilon", lambda x, _: x.shape)
ROTATED = _defined("rotated", "Tensor cosines, Tensor signed_sines", lambda x, *_: x.shape)
# Its stored factors stay outside, and are an input. A delegate would have to make its own constant anew in each call.
SCALED = _defined("scaled", "Tensor factors", lambda x, _: x.shape)

lowers(SCALED, traits=Trait.TAME)(lambda x, factors: multiply(x, factors))


def _with_all_axes(x: Tensor) -> Tensor:
    """Stored with its axes of size 1 too, as a delegate's inputs and results are, which spares reshaping those."""
    groups = [[axis] for axis in x.memory_order()]
    return Tensor.restored(x.stored(groups), groups, x.shape)


@lowers(NORMALIZED, traits=Trait.NOISY)
def normalized(x: Tensor, epsilon: float) -> Tensor:
    """Each row over the root of its mean square, to which an epsilon is added that is not zero."""
    x, width = _with_all_axes(x), static(x.shape[-1], "a norm")
    mean = products.linear(unary(Op.Square, x), as_tensor(torch.full((1, width), 1 / width)))
    # The bounds join that product, and spare the root its guards.
    return divide(x, unary(Op.SquareRoot, clamp(add(mean, epsilon), epsilon, _LARGEST_SQUARE)))


@lowers(ROTATED, traits=Trait.TAME)
def rotated(x: Tensor, cosines: Tensor, signed_sines: Tensor) -> Tensor:
    """Rotary positions, which pair each element of a row's first half with one of its second."""
    x, last, half = _with_all_axes(x), x.rank - 1, static(x.shape[-1], "a rotation") // 2
    swapped = concatenate([narrow(x, last, half, half), narrow(x, last, 0, half)], last)
    return add(multiply(x, cosines), multiply(swapped, signed_sines))


@lowers(ROUNDED_LINEAR, traits=Trait.WEIGHTED | Trait.NOISY)
def rounded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mixer: Tensor | None) -> Tensor:
    """The input is mixed in blocks, and rounded to 8 bits row by row."""
    if mixer is not None:
        blocks = (*x.shape[:-1], x.shape[-1] // mixer.shape[0], mixer.shape[0])
        x = products.linear(x.reshape(blocks), mixer).reshape(x.shape)
    return affine(products.linear(unary(Virtual.DYNAMIC_QUANTIZE, _with_all_axes(x)), weight), None, bias)


@lowers(ATTEND_IN_CACHE, traits=Trait.NOISY)
def attend_in_cache(
    x: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor, cap: float, sinks: Tensor | None
) -> Tensor:
    """`x` has the queries, [1, tokens, heads, width], scaled and over any cap. Each key head has two matrices.

    The heads that share a key become rows of one product, which so reads the cache once. The mask has those rows.
    """
    _, tokens, heads, width = x.shape
    group, results = static(heads, "the heads") // len(keys), []
    by_token = _with_all_axes(x)
    for number, (key, value) in enumerate(zip(keys, values, strict=True)):
        rows = narrow(by_token, 2, number * group, group).reshape((tokens * group, width))
        scores = products.matmul(Tensor.of(rows.contiguous()), key.permute((1, 0)))
        scores = add(multiply(unary(Op.Tanh, scores), cap) if cap else scores, mask)
        if sinks is None:
            shares = products.softmax(scores, 1)
        else:
            own = narrow(sinks, 0, number * group, group).unsqueeze(0).expand((tokens, group))
            column = Tensor.of(own.contiguous()).reshape((tokens * group, 1))
            shares = narrow(products.softmax(concatenate([column, scores], 1), 1), 1, 1, key.shape[0])
        results.append(products.matmul(shares, value).reshape((tokens, group * value.shape[1])))
    return concatenate(results, 1).reshape((1, tokens, heads, values[0].shape[1]))
