"""Sampling an image at points that are computed at run time.

XNNPACK has no gather, so each point gets a weight for every pixel. That beats a gather outside only on small images.
"""

import torch

from xnnlower.backend.builder.elementwise import add, as_tensor, clamp, multiply, subtract, unary
from xnnlower.backend.builder.movement import narrow, static
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.facts import facts_of
from xnnlower.backend.ir.sizes import largest, shape_of
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.registry import Call, Constraint, Trait, aten, lowers
from xnnlower.backend.reading.calls import value_of
from xnnlower.serialization.graph import Op

_BILINEAR, _BORDER, _REFLECTION = 0, 1, 2
_MOST_PIXELS, _PIXELS_PER_CHANNEL = 400, 64


def _is_small(call: Call) -> bool:
    _, channels, height, width = map(largest, shape_of(value_of(call.arguments["x"])))
    return height * width <= min(_MOST_PIXELS, _PIXELS_PER_CHANNEL * channels)


_CONSTRAINTS = [
    Constraint(
        "it is bilinear, with zeros or the border outside",
        lambda call: (
            call.arguments["interpolation_mode"] == _BILINEAR and call.arguments["padding_mode"] != _REFLECTION
        ),
        "it is not bilinear, or it reflects",
    ),
    Constraint(
        f"the image has at most {_MOST_PIXELS} pixels, and {_PIXELS_PER_CHANNEL} for each channel",
        _is_small,
        "for an image this large, ExecuTorch's own kernel is faster",
        "Nothing.",
    ),
    Constraint(
        "no NaN or infinity can reach it",
        lambda call: all(facts_of(x).range.is_finite for x in call.node.all_input_nodes),
        "a NaN or infinity may reach it, and would spread to every point",
    ),
]


def _shares(coordinate: Tensor, size: int, align_corners: bool, stays_inside: bool) -> Tensor:
    """[batch, size, points]: how near each row or column is to each point."""
    place = multiply(add(coordinate, 1.0), (size - align_corners) / 2)
    place = place if align_corners else subtract(place, 0.5)
    place = clamp(place, 0, size - 1) if stays_inside else clamp(place, -1, size)
    distance = unary(Op.Abs, subtract(place, as_tensor(torch.arange(float(size))[:, None])))
    return clamp(subtract(1.0, distance), low=0)


@lowers(
    aten.grid_sampler_2d.default,
    traits=Trait.NOISY | Trait.ACCUMULATES,
    constraints=_CONSTRAINTS,
    ignored=["interpolation_mode"],
    limits="the image's size is static",
)
def grid_sample(x: Tensor, grid: Tensor, padding_mode: int, align_corners: bool, out: Result) -> Tensor:
    batch, channels, *sizes = x.shape
    height, width = (static(size, "sampling") for size in sizes)
    points = grid.shape[1] * grid.shape[2]
    planes = Tensor.of(grid.reshape((batch, points, 2)).move_axis(2, 1).contiguous())
    columns, rows = (
        _shares(narrow(planes, 1, i, 1), size, align_corners, padding_mode == _BORDER)
        for i, size in enumerate((width, height))
    )
    weights = multiply(rows.unsqueeze(2), columns.unsqueeze(1)).reshape((batch, height * width, points))
    return matmul(x.reshape((batch, channels, height * width)), weights).reshape(out.shape)
