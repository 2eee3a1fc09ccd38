"""The index of the largest or smallest element along an axis."""

from typing import Any

from torch._ops import OpOverload

from xnnlower.backend.builder.elementwise import unary
from xnnlower.backend.builder.positions import first_greatest
from xnnlower.backend.builder.reductions import greatest
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import example, largest, product, replaced, shape_of
from xnnlower.backend.operators.arguments import Result, axes_of, axis_of
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, lowers, uses_first_result_only
from xnnlower.backend.reading.calls import value_of
from xnnlower.serialization.graph import Op

_FEWEST_RESULTS, _LONGEST_ROW = 64, 256
_LIMITS = "for indices, the axis is static"


def _has_many_results(call: Call) -> bool:
    """XNNPACK works on many results side by side. For a few, or along long rows, one scan outside is faster."""
    shape, dim = shape_of(value_of(call.arguments["x"])), call.arguments["dim"]
    if dim is None or not shape or (dim in (-1, len(shape) - 1) and largest(shape[-1]) > _LONGEST_ROW):
        return False
    return example(product(replaced(shape, dim % len(shape), 1))) >= _FEWEST_RESULTS


_WORTH_IT = Constraint(
    f"indices are wanted along one axis, for {_FEWEST_RESULTS} results or more; "
    f"a last axis is at most {_LONGEST_ROW} long",
    lambda call: (
        _has_many_results(call) or (isinstance(value_of(call.node), list | tuple) and uses_first_result_only(call.node))
    ),
    "for few indices or long rows, ExecuTorch's own kernel is faster",
    "Nothing.",
)


def _register(index_only: OpOverload, with_values: OpOverload, is_least: bool) -> None:
    def flipped(x: Tensor) -> Tensor:
        return unary(Op.Negate, x) if is_least else x

    options: dict[str, Any] = {
        "traits": Trait.INDEX_RESULT,
        "constraints": [_WORTH_IT],
        "ignored": ["keepdim"],
        "limits": _LIMITS,
    }

    @lowers(index_only, **options)
    def index(x: Tensor, dim: int, out: Result) -> Tensor:
        return first_greatest(flipped(x), axis_of(x, dim)).reshape(out.shape)

    @lowers(with_values, **options)
    def values_and_index(x: Tensor, dim: int, out: Result, used: list[int]) -> list[Tensor]:
        values = flipped(greatest(flipped(x), axes_of(x, dim))).reshape(out.shape)
        return [values, index(x, dim, out)] if 1 in used else [values]


_register(aten.argmax.default, aten.max.dim, is_least=False)
_register(aten.argmin.default, aten.min.dim, is_least=True)
