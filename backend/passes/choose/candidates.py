"""The equivalent lowerings of a convolution or linear."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node, substitute
from xnnlower.backend.ir.kinds import HALF
from xnnlower.backend.ir.layers import OUTPUT_TILE, filter_of, with_padded_outputs
from xnnlower.backend.ir.sizes import count_varying
from xnnlower.backend.passes.choose import stems, unrolling, winograd
from xnnlower.serialization.graph import Op


class Arithmetic(enum.Flag):
    FLOAT = enum.auto()
    HALF = enum.auto()
    INTEGER = enum.auto()

    @staticmethod
    def of(layer: Node) -> "Arithmetic":
        if filter_of(layer).scales is not None:
            return Arithmetic.INTEGER
        return Arithmetic.HALF if layer.precision == HALF else Arithmetic.FLOAT


_FLOATS = Arithmetic.FLOAT | Arithmetic.HALF
# An integer layer rounds its result to 8 bits, so it cannot be a sum of several.
_ALL = _FLOATS | Arithmetic.INTEGER
# Each sums in another order, and may multiply a NaN by the zeros that it pads with.
BROKEN_BY_ALL = Need.EXACT | Need.CONFINED


@dataclasses.dataclass(frozen=True)
class Candidate:
    op: Op
    build: Callable[[Node], Node | None]
    arithmetic: Arithmetic = Arithmetic.FLOAT
    growth_per_axis: float = 1  # Of a convolution's filter, for each axis along which it has more than one tap.
    needs_planes: bool = False
    breaks: Need = BROKEN_BY_ALL
    follows_sizes: bool = False  # It is for a dynamic height or width, which the others cannot take.

    def suits(self, layer: Node) -> bool:
        has_its_input = not self.needs_planes or stems.planes_of(layer.source) is not None
        is_of_its_kind = layer.op is self.op and self.follows_sizes == slides_on_dynamic_axes(layer)
        return is_of_its_kind and Arithmetic.of(layer) in self.arithmetic and has_its_input

    def extra_bytes(self, layer: Node) -> float:
        axes = sum(size != 1 for size in layer.inputs[1].shape[1:-1])
        return filter_of(layer).values.nbytes * (self.growth_per_axis**axes - 1)


def slides_on_dynamic_axes(layer: Node) -> bool:
    return layer.op is Op.Conv2d and bool(count_varying(layer.source.shape[1:]))


def _with_padded_products(build: Callable[[Node], Node | None], layer: Node) -> Node | None:
    if layer.params.group_output_channels % OUTPUT_TILE == 0 or (result := build(layer)) is None:
        return None

    def padded(node: Node, original: Node) -> Node:
        return (node.op is Op.FullyConnected and with_padded_outputs(node)) or node

    return substitute([result], padded, set(layer.inputs))[0]


def _transformed(build: Callable[..., Node | None], scheme: Any, arithmetic: Arithmetic, growth: float) -> Candidate:
    """Winograd leaves every element of a tile with the rounding error of the largest."""
    breaks = BROKEN_BY_ALL | Need.ZEROS | Need.RELATIVE
    return Candidate(Op.Conv2d, functools.partial(build, scheme), arithmetic, growth, breaks=breaks)


# The cache knows candidates by these names. The layer as it is goes by "direct".
CANDIDATES = {
    "padded outputs": Candidate(Op.FullyConnected, with_padded_outputs),
    "one product": Candidate(Op.Conv2d, unrolling.as_one_product, _ALL),
    "one padded product": Candidate(Op.Conv2d, functools.partial(_with_padded_products, unrolling.as_one_product)),
    "product of samples": Candidate(Op.Conv2d, unrolling.as_product_of_samples, follows_sizes=True),
    "product per row": Candidate(Op.Conv2d, unrolling.as_product_per_row, _FLOATS),
    "product per tap": Candidate(Op.Conv2d, unrolling.as_product_per_tap, _FLOATS),
    "product per phase": Candidate(Op.Conv2d, unrolling.as_product_per_phase, _ALL),
    "product of planes": Candidate(Op.Conv2d, stems.as_product_of_planes, _ALL, needs_planes=True),
    "rows as channels": Candidate(Op.Conv2d, stems.with_rows_as_channels, _ALL, needs_planes=True),
    "winograd 2": _transformed(winograd.winograd, winograd.TWO, _FLOATS, 4 / 3),
    "winograd 4": _transformed(winograd.winograd, winograd.FOUR, Arithmetic.FLOAT, 2),
    "winograd 2 down": _transformed(winograd.winograd_down, winograd.TWO, _FLOATS, (4 / 3) ** 0.5),
    "winograd 4 down": _transformed(winograd.winograd_down, winograd.FOUR, _FLOATS, 2**0.5),
    "batched winograd 2": _transformed(winograd.batched_winograd, winograd.TWO, Arithmetic.FLOAT, 4 / 3),
    "batched winograd 4": _transformed(winograd.batched_winograd, winograd.FOUR, Arithmetic.FLOAT, 2),
}
