"""Ranks a layer's candidates for a target with no timing, by what each makes XNNPACK's kernels do.

The prices are least-squares fits over every candidate of typical layers, on ExecuTorch 1.5.1's wheels: in instructions
under the emulator for Arm, and in nanoseconds on a Zen 3 core for AVX2 and a Skylake Xeon's for AVX-512.
`python -m benchmarks.costs` checks them.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from xnnlower.backend.cost.choosing import Timings
from xnnlower.backend.cost.work import Tiles, Work, work_of
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.target import Feature, Target
from xnnlower.serialization.graph import WEIGHTED, Datatype


class Kernels(NamedTuple):
    tiles: Tiles
    prices: Work

    def cost(self, result: Node) -> float:
        return sum(sum(map(operator.mul, work_of(node, self.tiles), self.prices)) for node in in_order([result]))

    def but(self, tiles: Tiles, **prices: float) -> "Kernels":
        return Kernels(tiles, self.prices._replace(**prices))


_NEON = Kernels(
    Tiles(rows=6, columns=8, depth=1, channels=8),
    Work(
        node=270,
        product_tile=55,
        product_step=15.2,
        narrow_step=40,
        convolution_tap=39,
        convolution_step=14.9,
        depthwise_pixel=12.3,
        depthwise_step=4.3,
        depthwise_tile=13.6,
        computed_byte=0.32,
        copied_byte=0.165,
        copied_stretch=29,
        padded_stretch=125,
        transposed_element=2.2,
        interleaved_row=11,
    ),
)
_NEON_HALF = _NEON.but(
    Tiles(6, 16, 1, 8),
    product_tile=70,
    product_step=16.1,
    convolution_step=15.8,
    depthwise_tile=0,
    transposed_element=0.93,
    interleaved_row=13,
)
_INT8_COPIES = {"transposed_element": 0.55, "interleaved_row": 15, "copied_byte": 0.14}
_NEON_DOT = _NEON.but(
    Tiles(4, 16, 4, 16), product_tile=145, product_step=4.9, convolution_tap=23, convolution_step=4.9, **_INT8_COPIES
)
_NEON_I8MM = _NEON.but(
    Tiles(4, 16, 8, 16), product_tile=188, product_step=4.3, convolution_tap=12, convolution_step=4.8, **_INT8_COPIES
)
# This build's convolution kernel keeps an accumulator on the stack, and so runs at 40% of a linear's rate.
_AVX2 = Kernels(
    Tiles(rows=5, columns=16, depth=1, channels=16),
    Work(
        node=190,
        product_tile=2.4,
        product_step=1.9,
        narrow_step=3.0,
        convolution_tap=0.4,
        convolution_step=4.7,
        depthwise_pixel=0.52,
        depthwise_step=1.2,
        computed_byte=0.024,
        copied_byte=0.027,
        copied_stretch=2.0,
        padded_stretch=11,
        transposed_element=0.34,
        interleaved_row=0.5,
        uncached_byte=0.02,
    ),
)
# Products are fast beside the memory here, so a copy pays for itself less often.
_AVX512 = Kernels(
    Tiles(rows=7, columns=32, depth=1, channels=16, halves=True),
    Work(
        node=900,
        product_step=10.3,
        narrow_step=9.8,
        convolution_tap=8.9,
        convolution_step=9.4,
        depthwise_step=6.9,
        computed_byte=0.143,
        copied_byte=0.085,
        copied_stretch=11.4,
        padded_stretch=230,
        transposed_element=2.8,
        interleaved_row=9.5,
        uncached_byte=0.053,
        filter_byte=0.036,
    ),
)


def kernels_of(target: Target, datatype: Datatype) -> list[Kernels]:
    """Those of every CPU that the target stands for. None, where nothing is known that beats XNNPACK's own node."""
    if datatype is Datatype.FP32 and not target.has(Feature.SME2):
        if target.cpu == "any":
            return [_NEON, _AVX2]
        return [_NEON if target.has(Feature.NEON) else _AVX512 if target.has(Feature.AVX512) else _AVX2]
    # A matrix unit speeds up the products that a candidate saves, and not the copies that it adds.
    if not target.has(Feature.DOT_PRODUCT) or target.has(Feature.SME2):
        return []
    return [_NEON_HALF if datatype is Datatype.FP16 else _NEON_I8MM if target.has(Feature.I8MM) else _NEON_DOT]


class CostModel:
    is_cached = False

    def __init__(self, target: Target) -> None:
        self._target = target
        is_x86 = target.has(Feature.AVX2)
        # A count of instructions sees no caches, so a smaller gain may be none on a phone.
        self.margin = 0.93 if is_x86 else 0.85
        self.cost_per_byte = 0.05 if is_x86 else 0.5
        self.most_growth = 1.0 if is_x86 else 0.04 if target.cpu == "any" else 0.5

    def timings(self, kind: str, build: Callable[[], dict[str, Node]]) -> Timings:
        """With several CPUs, each candidate's worst share of the direct node's cost counts."""
        candidates = build()
        datatype = next(node for node in in_order([candidates["direct"]]) if node.op in WEIGHTED).source.type.datatype
        if self._target.cpu == "any" and datatype is Datatype.FP32:
            # Few lowerings gain 15% with AVX-512, but the default must not lose there.
            limit = _AVX512.cost(candidates["direct"])
            candidates = {name: result for name, result in candidates.items() if _AVX512.cost(result) <= limit}
        costs = [
            {name: kernels.cost(result) for name, result in candidates.items()}
            for kernels in kernels_of(self._target, datatype)
        ]
        shares = {name: max((each[name] / each["direct"] for each in costs), default=1) for name in candidates}
        return {name: share * (costs[0]["direct"] if costs else 1) for name, share in shares.items()}
