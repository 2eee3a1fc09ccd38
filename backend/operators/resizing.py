"""Nearest, linear, cubic and antialiased resizing."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import functional

from xnnlower.backend.builder.movement import gather, repeat_each, static
from xnnlower.backend.builder.products import mix
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.sizes import Size, largest
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.indexing import MOST_RUNS
from xnnlower.backend.operators.registry import Trait, aten, lowers
from xnnlower.serialization.graph import ALIGN_CORNERS, Op, Resize

_LONGEST_MIXED = 2048
_LONGEST_PROBED = 2**20


def _axes(x: Tensor, scale_factors: list[float] | None, out: Result) -> Iterator[tuple[int, Size, Size, float | None]]:
    """Each resized axis with its old size, new size and factor, innermost first."""
    for axis in reversed(range(2, x.rank)):
        if x.shape[axis] != out.shape[axis] or (scale_factors and scale_factors[axis - 2] != 1):
            yield axis, x.shape[axis], out.shape[axis], scale_factors[axis - 2] if scale_factors else None


def _probe(values: torch.Tensor, rank: int, new: int, factor: float | None, **options: object) -> torch.Tensor:
    """What eager makes of each row of `values`. Its kernels differ by rank in how they round and take shortcuts."""
    image = values.reshape(1, len(values), *(1,) * (rank - 3), -1)
    target = {"scale_factor": (*(1.0,) * (rank - 3), factor)} if factor else {"size": (*(1,) * (rank - 3), new)}
    return functional.interpolate(image, **target, **options).reshape(len(values), new)  # type: ignore[arg-type]


@lowers(
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    traits=Trait.MOVES | Trait.PRESERVED,
    ignored=["output_size"],
    limits=f"unless the factor is whole, resized axes are static and at most {2 * MOST_RUNS} long",
)
def nearest(x: Tensor, scale_factors: list[float] | None, out: Result) -> Tensor:
    for axis, size, resized, factor in _axes(x, scale_factors, out):
        is_whole = factor is not None and factor % 1 == 0 and largest(size) <= _LONGEST_PROBED
        old, new = (largest(n) if is_whole else static(n, "nearest resizing") for n in (size, resized))
        indices = _probe(torch.arange(float(old))[None], x.rank, new, factor, mode="nearest")[0].long().tolist()
        if new % old == 0 and indices == [i // (new // old) for i in range(new)]:
            x = repeat_each(x, axis, new // old)
        elif isinstance(size, int) and new <= 2 * MOST_RUNS:
            x = gather(x, axis, indices)
        else:
            raise Unsupported("resizing this long an axis takes too many slices", "Resize by a whole factor.")
    return x


@lowers(
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_trilinear3d.vec,
    traits=Trait.PRESERVED | Trait.NATIVE_HALF | Trait.NOISY,
    ignored=["output_size"],
    limits="the result's size is static; so is the input's, where a scale_factor does not give a whole size",
)
def linear(x: Tensor, align_corners: bool, scale_factors: list[float] | None, out: Result) -> Tensor:
    axes = list(_axes(x, scale_factors, out))
    # XNNPACK samples by old / new, and eager by 1 / factor.
    by_sizes = align_corners or all(
        not factor or static(old, "resizing") * factor == new for _, old, new, factor in axes
    )
    if not axes:
        return x
    if by_sizes and x.rank <= 4:
        groups = [[0], list(range(2, x.rank - 1)), [x.rank - 1], [1]]
        height, width = (static(size, "the size of a resized image") for size in (1, *out.shape[2:])[-2:])
        flags = ALIGN_CORNERS * align_corners
        node = nodes.make(Op.StaticResizeBilinear2D, x.stored(groups), params=Resize(height, width), flags=flags)
        return Tensor.restored(node, groups, out.shape)
    return _by_matrices(x, axes, mode=("linear", "bilinear", "trilinear")[x.rank - 3], align_corners=align_corners)


def _by_matrices(x: Tensor, axes: Iterable[tuple[int, Size, Size, float | None]], **options: object) -> Tensor:
    for axis, size, resized, factor in axes:
        old, new = (static(n, "this kind of resizing") for n in (size, resized))
        if max(old, new) > _LONGEST_MIXED:
            raise Unsupported(f"an axis is longer than {_LONGEST_MIXED}", "Resize bilinearly, with size=.")
        x = mix(x, axis, _probe(torch.eye(old), x.rank, new, factor, **options).T)
    return x


_SMOOTH: dict[str, Any] = {
    "traits": Trait.PRESERVED | Trait.NOISY,
    "ignored": ["output_size"],
    "limits": f"resized axes are static and at most {_LONGEST_MIXED} long",
}


def _register_smooth(packet: Any, **options: object) -> None:
    def by_factors(x: Tensor, align_corners: bool, scale_factors: list[float] | None, out: Result) -> Tensor:
        return _by_matrices(x, list(_axes(x, scale_factors, out)), align_corners=align_corners, **options)

    def by_scales(
        x: Tensor, align_corners: bool, scales_h: float | None, scales_w: float | None, out: Result
    ) -> Tensor:
        return by_factors(x, align_corners, [scales_h, scales_w] if scales_h and scales_w else None, out)

    lowers(packet.vec, **_SMOOTH)(by_factors)
    lowers(packet.default, **_SMOOTH)(by_scales)


_register_smooth(aten.upsample_bicubic2d, mode="bicubic")
_register_smooth(aten._upsample_bilinear2d_aa, mode="bilinear", antialias=True)
_register_smooth(aten._upsample_bicubic2d_aa, mode="bicubic", antialias=True)
