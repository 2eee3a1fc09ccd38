"""Running sums, ranges and sliding windows along one axis."""

import torch

from xnnlower.backend.builder.elementwise import add, scaled
from xnnlower.backend.builder.movement import sliding_windows, static
from xnnlower.backend.builder.reductions import positions
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.windows import running_total
from xnnlower.backend.ir.sizes import example, largest, product, shape_of
from xnnlower.backend.operators.arguments import Result, axis_of
from xnnlower.backend.operators.casts import PLACEMENT, cast
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of

_LONGEST = 2**16
_FEWEST_ROWS, _FEW_ELEMENTS = 8, 512
_MOST_OVERLAP = 16


def _has_lanes(call: Call) -> bool:
    shape = shape_of(value_of(call.node)) or (1,)
    length, count = shape[call.arguments["dim"]], example(product(shape))
    return largest(length) <= _LONGEST and (count >= _FEWEST_ROWS * example(length) or count <= _FEW_ELEMENTS)


_WORTH_IT = Constraint(
    f"it has {_FEWEST_ROWS} rows or more, or at most {_FEW_ELEMENTS} elements; the axis is {_LONGEST:,} long at most",
    _has_lanes,
    "for few long rows, ExecuTorch's own kernel is faster",
    "Nothing.",
)


@lowers(
    aten.cumsum.default,
    traits=Trait.ACCUMULATES | Trait.ON_INTEGERS | Trait.TAME,
    constraints=[_WORTH_IT],
    ignored=["dtype"],
)
def cumulative_sum(x: Tensor, dim: int, out: Result, dtypes: dict[str, torch.dtype]) -> Tensor:
    x = x if out.dtype == dtypes["x"] else cast(x, out.dtype, dtypes["x"])
    return running_total(x, axis_of(x, dim)) if x.rank else x


_BOUNDED = Constraint(
    f"it has at most {_LONGEST:,} elements",
    lambda call: largest(shape_of(value_of(call.node))[0]) <= _LONGEST,
    "its length has no bound, or a large one",
    f"Export with Dim(max=...), of at most {_LONGEST:,}.",
)


@lowers(
    aten.arange.start_step,
    traits=Trait.LIGHT | Trait.ACCUMULATES | Trait.ON_INTEGERS | Trait.TAME,
    constraints=[_BOUNDED],
    ignored=["end", *PLACEMENT],
    limits="a dynamic length must be that of some tensor in the delegate",
)
def arange(start: float, step: float, out: Result) -> Tensor:
    return add(scaled(add(positions(out.shape[0]), -1.0), step), start)


_FEW_COPIES = Constraint(
    f"a window is at most {_MOST_OVERLAP} steps long",
    lambda call: call.arguments["size"] <= _MOST_OVERLAP * call.arguments["step"],
    "for windows that overlap this much, ExecuTorch's own kernel is faster",
    "Nothing.",
)


@lowers(aten.unfold_copy.default, traits=Trait.MOVES, constraints=[_FEW_COPIES], limits="the axis is static")
def unfold(x: Tensor, dimension: int, size: int, step: int, out: Result) -> Tensor:
    if not x.rank:
        return x.reshape(out.shape)
    axis = axis_of(x, dimension)
    return sliding_windows(x, axis, size, step, static(out.shape[axis], "a sliding window")).move_axis(axis + 1, -1)
