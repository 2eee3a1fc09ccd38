"""Operators that only relabel axes or repeat elements. They emit no node until something reads their result."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import Size, replaced, size_of
from xnnlower.backend.operators.arguments import Result, axis_of
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of

LAZY = Trait.MOVES | Trait.LIGHT


@lowers(
    aten.view_copy.default,
    aten.unsqueeze_copy.default,
    aten.squeeze_copy.default,
    aten.squeeze_copy.dim,
    aten.squeeze_copy.dims,
    traits=LAZY | Trait.VIEW,
    ignored=["size", "dim"],
    limits="with several dynamic axes in the result, only static axes may be split or merged, in up to 64 parts",
)
def reshape(x: Tensor, out: Result) -> Tensor:
    return x.reshape(out.shape)


def _only_restrides(call: Call) -> bool:
    x = value_of(call.arguments["x"])

    def steps(sizes: Sequence[Any], strides: Sequence[Any]) -> list[tuple[Size, Size]]:
        pairs = zip(map(size_of, sizes), map(size_of, strides), strict=True)
        return [(size, stride) for size, stride in pairs if size != 1]

    asked = steps(*fx.node.map_arg((call.arguments["size"], call.arguments["stride"]), value_of))
    return asked == steps(x.shape, x.stride()) and not call.arguments["storage_offset"]


_SAME_ELEMENTS = Constraint(
    "it changes only the strides of axes of size 1", _only_restrides, "it reads memory in an order of its own"
)
lowers(
    aten.as_strided_copy.default,
    traits=LAZY | Trait.VIEW,
    constraints=[_SAME_ELEMENTS],
    ignored=["size", "stride", "storage_offset"],
)(reshape)


@lowers(aten.permute_copy.default, traits=LAZY)
def permute(x: Tensor, dims: list[int]) -> Tensor:
    return x.permute(axis_of(x, dim) for dim in dims)


@lowers(
    aten.expand_copy.default,
    traits=LAZY,
    ignored=["size", "implicit"],
    limits="a dynamic size must be that of some tensor in the delegate",
)
def expand(x: Tensor, out: Result) -> Tensor:
    return x.expand(out.shape)


@lowers(aten.repeat.default, traits=LAZY, ignored=["repeats"])
def repeat(x: Tensor, out: Result) -> Tensor:
    x = x.reshape((1,) * (len(out.shape) - x.rank) + x.shape)
    for axis, size in enumerate(out.shape):
        copies = x.unsqueeze(axis)
        x = copies.expand(replaced(copies.shape, axis, size // x.shape[axis])).reshape(replaced(x.shape, axis, size))
    return x
