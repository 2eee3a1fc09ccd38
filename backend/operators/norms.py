"""Normalization layers."""

from collections.abc import Collection

from xnnlower.backend.builder.elementwise import add, affine, clamp, multiply, reciprocal_sqrt, subtract
from xnnlower.backend.builder.reductions import centered, mean, mean_square
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir.sizes import count_varying, example, largest_divisor, product
from xnnlower.backend.operators.arguments import per_channel
from xnnlower.backend.operators.registry import STATISTICS_UNUSED, Constraint, Trait, aten, lowers

_LONGEST_ROW = 256


def _standardized(x: Tensor, axes: Collection[int], eps: float) -> Tensor:
    deviations, _ = centered(x, axes)
    result = multiply(deviations, reciprocal_sqrt(add(mean_square(deviations, axes), eps)))
    return _in_shape_of(result, x)


def _in_shape_of(result: Tensor, x: Tensor) -> Tensor:
    """Back in the stored shape of the input, so that the affine part lies next to the weights it can be folded into."""
    pieces = sorted(x.pieces, key=lambda piece: piece.place)
    if x.is_rigid or not all(piece.place for piece in pieces):
        return result
    order = [x.pieces.index(piece) for piece in pieces]
    in_memory = result.reshape([piece.size for piece in x.pieces]).permute(order)
    return x.over(in_memory.reshape(x.node.shape).contiguous())


def _channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return affine(x, weight and per_channel(weight, x), bias and per_channel(bias, x))


@lowers(aten.native_layer_norm.default, traits=Trait.NOISY, constraints=[STATISTICS_UNUSED])
def layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return affine(_standardized(x, range(x.rank - len(normalized_shape), x.rank), eps), weight, bias)


@lowers(aten.native_group_norm.default, traits=Trait.NOISY, constraints=[STATISTICS_UNUSED], ignored=["N", "C", "HxW"])
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float) -> Tensor:
    if x.is_rigid and group not in (1, x.shape[1]):
        return _channel_affine(_standardized_by_mixing(x, group, eps), weight, bias)
    if _is_channels_last(x):
        return _normalized_pixels(x, group, weight, bias, eps)
    grouped = x.reshape((x.shape[0], group, x.shape[1] // group, *x.shape[2:]))
    return _channel_affine(_standardized(grouped, range(2, grouped.rank), eps).reshape(x.shape), weight, bias)


def _is_channels_last(x: Tensor) -> bool:
    if x.rank < 3 or count_varying(x.shape[1:]) or x.shape[1] == 1 or product(x.shape[2:]) == 1:
        return False
    places = [piece.place for piece in x.move_axis(1, -1).pieces]
    return all(places) and places == sorted(places)


def _normalized_pixels(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Three passes over the image. Each calls a kernel for every row, so a row holds several pixels."""
    batch, channels, pixels = x.shape[0], example(x.shape[1]), example(product(x.shape[2:]))
    abreast = largest_divisor(pixels, _LONGEST_ROW // channels)
    shape, layout = (batch, groups, channels // groups, pixels // abreast, abreast), [[0], [], [3], [4, 1, 2]]
    rows = Tensor.restored(x.reshape(shape).stored(layout), layout, shape)
    weight, bias = (each and each.reshape((groups, channels // groups, 1, 1)) for each in (weight, bias))

    def group_mean(values: Tensor) -> Tensor:
        return mean(mean(mean(values, [3]), [4]), [2])

    rough = subtract(rows, group_mean(rows))
    # The first mean's rounding error, which is large beside a small spread.
    offset = group_mean(rough)
    variance = clamp(subtract(group_mean(multiply(rough, rough)), multiply(offset, offset)), low=0)
    scale = affine(reciprocal_sqrt(add(variance, eps)), weight, None)
    return _in_shape_of(affine(rough, scale, subtract(bias or 0.0, multiply(offset, scale))), x)


def _standardized_by_mixing(x: Tensor, groups: int, eps: float) -> Tensor:
    """With several dynamic axes the channels cannot be split, but their means can."""

    def group_mean(values: Tensor) -> Tensor:
        means = mean(values, range(2, x.rank))
        grouped = means.reshape((x.shape[0], groups, x.shape[1] // groups))
        return Tensor.of(mean(grouped, [2]).expand(grouped.shape).reshape(x.shape[:2]).contiguous()).reshape(
            means.shape
        )

    rough = subtract(x, group_mean(x))
    deviations = subtract(rough, group_mean(rough))
    return multiply(deviations, reciprocal_sqrt(add(group_mean(multiply(deviations, deviations)), eps)))


@lowers(
    aten._native_batch_norm_legit_no_training.default,
    traits=Trait.FOLDS_IN_HALF | Trait.NOISY,
    constraints=[STATISTICS_UNUSED],
    ignored=["momentum"],
)
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor, running_var: Tensor, eps: float
) -> Tensor:
    scale = affine(reciprocal_sqrt(add(running_var, eps)), weight, None)
    return _channel_affine(x, scale, subtract(bias or 0.0, multiply(running_mean, scale)))


_BATCH_STATISTICS = Constraint("training is true", lambda call: call.arguments["training"], "it has no statistics")


@lowers(
    aten._native_batch_norm_legit.no_stats,
    traits=Trait.NOISY,
    constraints=[STATISTICS_UNUSED, _BATCH_STATISTICS],
    ignored=["training", "momentum"],
)
def batch_norm_without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _channel_affine(_standardized(x, [0, *range(2, x.rank)], eps), weight, bias)


_OWN_STATISTICS = Constraint(
    "it keeps no running statistics",
    lambda call: call.arguments["use_input_stats"] and call.arguments["running_mean"] is None,
    "it keeps running statistics",
)


@lowers(
    aten.instance_norm.default,
    traits=Trait.PRESERVED | Trait.NOISY,
    constraints=[_OWN_STATISTICS],
    ignored=["running_mean", "running_var", "use_input_stats", "momentum", "cudnn_enabled"],
)
def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if _is_channels_last(x):
        return _normalized_pixels(x, example(x.shape[1]), weight, bias, eps)
    return _channel_affine(_standardized(x, range(2, x.rank), eps), weight, bias)
