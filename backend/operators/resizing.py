"""Nearest, linear, cubic and antialiased resizing."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from xnnlower.backend.builder.elementwise import add, scaled
from xnnlower.backend.builder.movement import gather, repeat_each
from xnnlower.backend.builder.products import mix
from xnnlower.backend.builder.spreading import enlarged
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.builder.weighing import has_many_channels, resized
from xnnlower.backend.builder.windows import stepped
from xnnlower.backend.errors import NeedsStaticSize, Unsupported
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.sizes import Size, always, count_varying, divides, example, planned
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.indexing import MOST_RUNS
from xnnlower.backend.operators.registry import Trait, aten, lowers
from xnnlower.serialization.graph import ALIGN_CORNERS, Op, Resize

_LONGEST_MIXED = 2048
_LONGEST_PROBED = 2**20
_LONGEST_WEIGHED = 8192
# What a filter costs beyond a matrix's transposes, for each element and each pixel, in multiplications of a product.
_REPEATING, _AVERAGING = (50, 700), (80, 1600)
_DYNAMIC = (
    f"unless its factor is whole, a dynamic axis is at most {_LONGEST_WEIGHED} long, no NaN or infinity reaches it, "
    "and its new size is fixed or follows from that of some tensor in the delegate"
)


class _Axis(NamedTuple):
    position: int
    old: Size
    new: Size
    factor: float | None

    @property
    def times(self) -> int:
        """The whole factor that enlarges it at every size, or 0."""
        times = self.new // self.old if divides(self.old, self.new) else 0
        return times if isinstance(times, int) and self.factor in (None, times) else 0

    @property
    def step(self) -> int:
        """The same for shrinking."""
        if self.factor:
            return int(1 / self.factor) if 1 / self.factor % 1 == 0 else 0
        return _Axis(self.position, self.new, self.old, None).times


def _axes(x: Tensor, scale_factors: list[float] | None, out: Result) -> Iterator[_Axis]:
    """Those that are resized, innermost first."""
    for axis in reversed(range(2, x.rank)):
        if x.shape[axis] != out.shape[axis] or (scale_factors and scale_factors[axis - 2] != 1):
            yield _Axis(axis, x.shape[axis], out.shape[axis], scale_factors[axis - 2] if scale_factors else None)


def _probe(values: torch.Tensor, rank: int, new: int, factor: float | None, **options: object) -> torch.Tensor:
    """What eager makes of each row of `values`. Its kernels differ by rank in how they round and take shortcuts."""
    image = values.reshape(1, len(values), *(1,) * (rank - 3), -1)
    target = {"scale_factor": (*(1.0,) * (rank - 3), factor)} if factor else {"size": (*(1,) * (rank - 3), new)}
    return functional.interpolate(image, **target, **options).reshape(len(values), new)  # type: ignore[arg-type]


_NEAREST: dict[str, Any] = {
    "traits": Trait.MOVES | Trait.PRESERVED,
    "ignored": ["output_size"],
    "limits": f"unless a whole factor enlarges it, a static axis ends up at most {2 * MOST_RUNS} long; {_DYNAMIC}",
}


@lowers(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec, **_NEAREST)
def nearest(x: Tensor, scale_factors: list[float] | None, out: Result, finite: bool) -> Tensor:
    return _picked(x, list(_axes(x, scale_factors, out)), finite, "nearest")


@lowers(
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
    **_NEAREST,
)
def nearest_exact(x: Tensor, scale_factors: list[float] | None, out: Result, finite: bool) -> Tensor:
    """It measures from the middle of a pixel, where the other does from its corner."""
    return _picked(x, list(_axes(x, scale_factors, out)), finite, "nearest-exact")


def _picked(x: Tensor, axes: Sequence[_Axis], finite: bool, mode: str) -> Tensor:
    factors = {axis.position: times for axis in axes if (times := _repeats(axis, x.rank, mode))}
    if x.is_rigid and len(factors) == len(axes) and count_varying(axis.old for axis in axes):
        return _enlarged(x, axes, factors, finite, mode="nearest")
    for axis in axes:
        if axis.position in factors and (isinstance(axis.old, int) or not x.is_rigid):
            x = repeat_each(x, axis.position, factors[axis.position])
        elif isinstance(axis.old, int) and isinstance(axis.new, int):
            if axis.new > 2 * MOST_RUNS:
                raise Unsupported("resizing this long an axis takes too many slices", "Resize by a whole factor.")
            x = gather(x, axis.position, _nearest_indices(axis, x.rank, mode))
        elif axis.step:
            x = stepped(x, axis.position, 0 if mode == "nearest" else axis.step // 2, axis.new, axis.step)
        else:
            x = _by_matrices(x, [axis], finite, mode)
    return x


def _nearest_indices(axis: _Axis, rank: int, mode: str) -> list[int]:
    """At the largest size."""
    places = torch.arange(float(planned(axis.old)))[None]
    return _probe(places, rank, planned(axis.new), axis.factor, mode=mode)[0].long().tolist()


def _repeats(axis: _Axis, rank: int, mode: str) -> int | None:
    """How often nearest resizing repeats each pixel, if it does that. Eager's rounding can make it miss one."""
    times = axis.new // axis.old if isinstance(axis.old, int) else axis.times
    if not (isinstance(times, int) and times) or planned(axis.old) > _LONGEST_PROBED:
        return None
    repeated = [i // times for i in range(times * planned(axis.old))]
    return times if _nearest_indices(axis, rank, mode) == repeated else None


@lowers(
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_trilinear3d.vec,
    traits=Trait.PRESERVED | Trait.NATIVE_HALF | Trait.NOISY,
    ignored=["output_size"],
    limits=_DYNAMIC,
)
def linear(x: Tensor, align_corners: bool, scale_factors: list[float] | None, out: Result, finite: bool) -> Tensor:
    axes = list(_axes(x, scale_factors, out))
    if not axes:
        return x
    # XNNPACK samples by old / new, and eager by 1 / factor.
    by_sizes = align_corners or all(not factor or example(old) * factor == new for _, old, new, factor in axes)
    height, width = (1, *out.shape[2:])[-2:]
    if by_sizes and x.rank <= 4 and isinstance(height, int) and isinstance(width, int):
        groups = [[0], list(range(2, x.rank - 1)), [x.rank - 1], [1]]
        flags = ALIGN_CORNERS * align_corners
        node = nodes.make(Op.StaticResizeBilinear2D, x.stored(groups), params=Resize(height, width), flags=flags)
        return Tensor.restored(node, groups, out.shape)
    mode = ("linear", "bilinear", "trilinear")[x.rank - 3]
    if count_varying(out.shape[2:]) and not align_corners:
        if all(axis.times for axis in axes):
            return _enlarged(x, axes, {axis.position: axis.times for axis in axes}, finite, mode=mode)
        if all(axis.step for axis in axes):
            return functools.reduce(_thinned, axes, x)
    return _by_matrices(x, axes, finite, mode=mode, align_corners=align_corners)


def _thinned(x: Tensor, axis: _Axis) -> Tensor:
    """Each new pixel lies in the middle of a step: on an old one, or between two."""
    starts = sorted({(axis.step - 1) // 2, axis.step // 2})
    parts = [stepped(x, axis.position, start, axis.new, axis.step) for start in starts]
    return functools.reduce(add, (scaled(part, 1 / len(parts)) for part in parts))


def _enlarged(x: Tensor, axes: Sequence[_Axis], factors: Mapping[int, int], finite: bool, mode: str) -> Tensor:
    """By a filter, whose cost is for each pixel, or by matrices, whose cost grows with the axes."""
    per_element, per_pixel = _REPEATING if mode == "nearest" else _AVERAGING
    by_filter = per_element + per_pixel / example(x.shape[1])
    by_matrices = 0.0
    for axis in _in_turn(x, axes):
        by_matrices = by_matrices / factors[axis.position] + example(axis.old)
    is_short = all(planned(axis.old) <= _LONGEST_WEIGHED and planned(axis.new) <= _LONGEST_WEIGHED for axis in axes)
    if x.rank > 4 or (finite and is_short and by_matrices < by_filter):
        return _by_matrices(x, axes, finite, mode=mode)
    if x.rank == 4:
        return enlarged(x, factors, mode != "nearest")
    return enlarged(x.unsqueeze(2), {3: factors[2]}, mode != "nearest").squeeze(2)


def _in_turn(x: Tensor, axes: Sequence[_Axis]) -> Sequence[_Axis]:
    """So that the last product leaves the axes in the order that they had."""
    return axes[::-1] if x.is_rigid and has_many_channels(x) else axes


def _by_matrices(x: Tensor, axes: Sequence[_Axis], finite: bool, mode: str, **options: bool) -> Tensor:
    for axis, old, new, factor in _in_turn(x, axes):
        if isinstance(old, int) and isinstance(new, int):
            if max(old, new) > _LONGEST_MIXED:
                raise Unsupported(f"an axis is longer than {_LONGEST_MIXED}", "Resize bilinearly, with size=.")
            x = mix(x, axis, _probe(torch.eye(old), x.rank, new, factor, mode=mode, **options).T)
            continue
        if max(planned(old), planned(new)) > _LONGEST_WEIGHED:
            raise Unsupported(f"a dynamic axis may be longer than {_LONGEST_WEIGHED}", "Export with a lower Dim(max=).")
        if not finite:
            raise Unsupported("a NaN or infinity may reach it, and would spread along the dynamic axis")
        # Some of eager's kernels take these for a copy or a doubling, whatever the factor says.
        if factor and factor % 1 and not always(lambda old, new: new not in (old, 2 * old), old, new):
            raise NeedsStaticSize("at some sizes its factor rounds to a whole one")
        x = resized(x, axis, new, factor, mode, options.get("align_corners", False), options.get("antialias", False))
    return x


_SMOOTH: dict[str, Any] = {
    "traits": Trait.PRESERVED | Trait.NOISY,
    "ignored": ["output_size"],
    "limits": f"static axes are at most {_LONGEST_MIXED} long; {_DYNAMIC}",
}


def _register_smooth(packet: Any, mode: str, **options: bool) -> None:
    def by_factors(
        x: Tensor, align_corners: bool, scale_factors: list[float] | None, out: Result, finite: bool
    ) -> Tensor:
        axes = list(_axes(x, scale_factors, out))
        return _by_matrices(x, axes, finite, mode, align_corners=align_corners, **options)

    def by_scales(
        x: Tensor, align_corners: bool, scales_h: float | None, scales_w: float | None, out: Result, finite: bool
    ) -> Tensor:
        return by_factors(x, align_corners, [scales_h, scales_w] if scales_h and scales_w else None, out, finite)

    lowers(packet.vec, **_SMOOTH)(by_factors)
    lowers(packet.default, **_SMOOTH)(by_scales)


_register_smooth(aten.upsample_bicubic2d, mode="bicubic")
_register_smooth(aten._upsample_bilinear2d_aa, mode="bilinear", antialias=True)
_register_smooth(aten._upsample_bicubic2d_aa, mode="bicubic", antialias=True)
