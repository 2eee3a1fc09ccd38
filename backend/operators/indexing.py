"""Indexing with constant indices. Reflection and replication padding and most resizing decompose into it."""

import torch
from torch import fx

from xnnlower.backend.builder.movement import gather, runs_of, static
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import evaluate
from xnnlower.backend.ir.sizes import example_shape, product
from xnnlower.backend.ir.weights import Weights
from xnnlower.backend.operators.arguments import Result, axis_of
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of

MOST_RUNS = 512


def _indices(call: Call) -> list[fx.Node]:
    return [index for index in call.arguments.get("indices", [call.arguments.get("index")]) if index is not None]


def _has_few_runs(call: Call) -> bool:
    indices = _indices(call)
    if torch.broadcast_shapes(*(value_of(index).shape for index in indices)).numel() <= MOST_RUNS:
        return True
    varying = [index for index in indices if value_of(index).numel() > 1]
    if len(varying) > 1 or not call.constants.is_readable(varying[0]):
        return False
    return len(runs_of(call.constants.value(varying[0]).flatten().tolist())) <= MOST_RUNS


_CONSTRAINTS = [
    Constraint(
        "the indices are constant integers",
        lambda call: all(
            i in call.constants and value_of(i).dtype in (torch.int64, torch.int32) for i in _indices(call)
        ),
        "its indices are computed at run time, and XNNPACK has no gather",
    ),
    Constraint(
        f"they form at most {MOST_RUNS} ascending runs", _has_few_runs, f"its indices need more than {MOST_RUNS} slices"
    ),
]
_STATIC = "indexed axes are static"


@lowers(aten.index_select.default, traits=Trait.MOVES, constraints=_CONSTRAINTS, limits=_STATIC)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return gather(x, axis_of(x, dim), index) if x.rank else x


@lowers(aten.index.Tensor, traits=Trait.MOVES, constraints=_CONSTRAINTS, limits=_STATIC)
def advanced_index(x: Tensor, indices: list[Tensor | None], out: Result) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    sizes = [static(x.shape[axis], "indexing") for axis in axes]
    shape = nodes.broadcast_shape(*(index.shape for index in given.values()))
    stored = [index.contiguous() for index in given.values()]

    def flat_indices() -> Weights:
        flat = torch.zeros(example_shape(shape), dtype=torch.int64)
        for index, size in zip(stored, sizes, strict=True):
            flat = flat * size + evaluate(index).values.long() % size
        return Weights(flat)

    # Indexed axes that are not neighbours go to the front of the result.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    x = x.permute([*others[:at], *axes, *others[at:]])
    x = x.reshape((*x.shape[:at], product(sizes), *x.shape[at + len(axes) :]))
    return gather(x, at, Tensor.of(nodes.unread(shape, flat_indices))).reshape(out.shape)
