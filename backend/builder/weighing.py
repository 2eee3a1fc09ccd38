"""Resizing as a matrix that the delegate works out from the sizes at hand, with a row for each new pixel."""

from xnnlower.backend.builder.elementwise import Operand, add, clamp, divide, minimum, multiply, subtract, unary
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.reductions import length, positions, total
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import Size, example
from xnnlower.serialization.graph import Op

_FEWEST_CHANNELS = 32


def resized(
    x: Tensor, axis: int, new: Size, factor: float | None, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    """Its arithmetic on places follows eager's, step by step."""
    old = x.shape[axis]
    last = subtract(length(old), 1.0)
    if align_corners:
        scale: Operand = divide(last, clamp(subtract(length(new), 1.0), low=1))
    else:
        scale = 1 / factor if factor else divide(length(old), length(new))
    rows, columns = subtract(positions(new), 1.0).unsqueeze(1), subtract(positions(old), 1.0).unsqueeze(0)
    is_cubic = mode == "bicubic"
    if antialias:
        apart = subtract(add(columns, 0.5), multiply(add(rows, 0.5), scale))
        apart = divide(apart, clamp(scale, low=1) if isinstance(scale, Tensor) else max(scale, 1))
        weights = _cubic(apart, -0.5) if is_cubic else _tent(apart)
        matrix = divide(weights, clamp(total(weights, [1]), low=2.0**-20))
    elif mode.startswith("nearest"):
        places = multiply(rows if mode == "nearest" else add(rows, 0.5), scale)
        matrix = _tent(subtract(minimum(unary(Op.Floor, places), last), columns))
    else:
        places = multiply(rows, scale) if align_corners else subtract(multiply(add(rows, 0.5), scale), 0.5)
        if is_cubic:
            matrix = _cubic_with_borders(places, columns, last)
        else:
            matrix = _tent(subtract(minimum(clamp(places, low=0), last), columns))
    if has_many_channels(x):
        pixels = x.move_axis(1, -1).move_axis(axis - 1, -2)
        return matmul(matrix, pixels).move_axis(-2, axis - 1).move_axis(-1, 1)
    if axis == x.rank - 1:
        return matmul(x, matrix.permute((1, 0)))
    return matmul(matrix, x.move_axis(axis, -2)).move_axis(-2, axis)


def has_many_channels(x: Tensor) -> bool:
    """Whether they fill a product's columns as they lie, which spares transposing the image into planes and back."""
    return x.memory_order()[-1] == 1 and example(x.shape[1]) >= _FEWEST_CHANNELS


def _tent(apart: Tensor) -> Tensor:
    return clamp(subtract(1.0, unary(Op.Abs, apart)), 0, 1)


def _cubic(apart: Tensor, sharpness: float) -> Tensor:
    """Keys' kernel. Each of its two parts is zero at the ends of its stretch, so clamping picks between them."""
    distance = unary(Op.Abs, apart)
    near, far = clamp(distance, 0, 1), clamp(distance, 1, 2)
    inner = add(multiply(subtract(multiply(near, sharpness + 2), sharpness + 3), multiply(near, near)), 1.0)
    outer = multiply(multiply(subtract(far, 1.0), sharpness), unary(Op.Square, subtract(far, 2.0)))
    return add(inner, outer)


def _cubic_with_borders(places: Tensor, columns: Tensor, last: Tensor) -> Tensor:
    """The two taps beyond each end read the pixel at that end."""
    matrix = _cubic(subtract(places, columns), -0.75)
    for inwards, is_end in ((places, _tent(columns)), (subtract(last, places), _tent(subtract(last, columns)))):
        beyond = add(_cubic(add(inwards, 1.0), -0.75), _cubic(add(inwards, 2.0), -0.75))
        matrix = add(matrix, multiply(beyond, is_end))
    return matrix
