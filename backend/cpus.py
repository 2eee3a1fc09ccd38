"""One row for each CPU that a file can be made for: what it has, and what its kernels cost.

Prices are instructions under the emulator for Arm, and nanoseconds on a Zen 3 core for AVX2 and a Skylake Xeon's for
AVX-512, all on ExecuTorch 1.5.1's wheels. `python -m benchmarks.costs` checks and fits those of `Kernels`.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from xnnlower.serialization.graph import Datatype


class Feature(enum.Flag):
    NONE = 0
    NEON = enum.auto()
    FLOAT16 = enum.auto()  # Arithmetic in float16. x86 only stores it.
    I8MM = enum.auto()
    SME2 = enum.auto()


class Tiles(NamedTuple):
    """What one call of a kernel works on, from XNNPACK's configs."""

    rows: int  # Of a matrix product.
    columns: int
    depth: int  # Its inner size is rounded up to this.
    channels: int  # Of a depthwise convolution.
    halves: bool = False  # For few outputs there is a kernel of half the columns, at the same rate for each column.


class Work(NamedTuple):
    """Counts for a node, or the price of each for a CPU."""

    node: float = 0
    product_tile: float = 0  # Loading the bias and storing the result.
    product_step: float = 0  # One inner index of one tile.
    narrow_step: float = 0  # The same, where XNNPACK picks its kernel for few outputs.
    convolution_tap: float = 0  # Fetching a tile's pointers for one tap.
    convolution_step: float = 0
    depthwise_pixel: float = 0  # For each tap.
    depthwise_step: float = 0  # One tap of one tile of channels.
    depthwise_tile: float = 0
    computed_byte: float = 0
    copied_byte: float = 0
    copied_stretch: float = 0
    padded_stretch: float = 0
    transposed_element: float = 0
    interleaved_row: float = 0  # Where one of the two axes is short, and ends in a part of the kernel's tile.
    uncached_byte: float = 0
    distant_byte: float = 0  # Of a tensor, beyond what any cache holds.
    filter_byte: float = 0
    table_byte: float = 0  # Of pointers that are worked out at each run.
    barrier: float = 0  # Handing a node to the threads, and waiting for them all.
    shared_byte: float = 0  # Of a thread's part. Some of what it reads was written by another core.
    gathered_byte: float = 0  # That a node on one thread takes from the other cores.


class Kernels(NamedTuple):
    tiles: Tiles
    prices: Work

    def but(self, tiles: Tiles, **prices: float) -> "Kernels":
        return Kernels(tiles, self.prices._replace(**prices))


class Rates(NamedTuple):
    """Coarser prices, for a whole layer whose lowering is not known yet."""

    name: str
    product: Mapping[str, float]  # One multiply-add, by precision.
    depthwise: Mapping[str, float]
    depth: int  # An integer kernel pads the channels of each tap to a multiple of this.
    direct: float  # XNNPACK's own float convolution, as a share of a linear.
    conversion: float  # One element, to or from 8 or 16 bits.
    byte: float  # Of a weight, which comes from memory.


class Thrift(NamedTuple):
    """How much another lowering of a layer must gain."""

    margin: float  # It must cost at most this share of the one that it replaces.
    cost_per_byte: float  # Of a larger filter. Alone, a layer finds it in the cache. In a model it comes from memory.
    most_growth: float  # Transformed filters may add this share to a delegate's weights.
    weight_of_threads: float = 0.5  # Of its cost on several threads, beside that on one, if their number is not named.


class Cpu(NamedTuple):
    features: Feature
    flag: str  # In /proc/cpuinfo. It tells this CPU from those in the rows above.
    emulated_as: str  # By QEMU.
    # A candidate is ranked by the worst of its type's kernels. With none, XNNPACK's own node stays.
    kernels: Mapping[Datatype, tuple[Kernels, ...]]
    rates: tuple[Rates, ...]
    thrift: Thrift
    never_slower_on: Kernels | None = None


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
        table_byte=2.5,
        # No count shows these. They are x86's times, at three instructions for each nanosecond.
        distant_byte=0.15,
        barrier=4800,
        shared_byte=0.12,
        gathered_byte=0.12,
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
        # These are from an Ice Lake Xeon. Its barrier of 1.6 µs is halved, since this core is about twice as fast.
        distant_byte=0.05,
        table_byte=0.33,
        barrier=800,
        shared_byte=0.02,
        gathered_byte=0.06,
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
        distant_byte=0.1,
        table_byte=0.7,
        barrier=3300,
        shared_byte=0.08,
        gathered_byte=0.08,
    ),
)

_AVX2_RATES = Rates(
    "x86 without VNNI",
    {"float32": 0.025, "static": 0.0225, "dynamic": 0.021, "int4": 0.016},
    {"float32": 0.065, "static": 0.108},
    depth=8,
    direct=2.3,
    conversion=0.13,
    byte=0.03,
)
# Derived from those above, and not measured. So are i8mm's.
_AVX512_RATES = _AVX2_RATES._replace(
    name="x86 with VNNI", product={"float32": 0.014, "static": 0.006, "dynamic": 0.006, "int4": 0.006}, direct=1.0
)
_NEON_RATES = Rates(
    "Arm without dot products",
    {"float32": 0.318, "static": 0.25, "dynamic": 0.31, "int4": 0.5},
    {"float32": 0.905, "float16": 0.5, "static": 0.823},
    depth=8,
    direct=1.0,
    conversion=1.1,
    byte=0.5,
)
_DOT_RATES = _NEON_RATES._replace(
    name="Arm with dot products",
    product={"float32": 0.318, "float16": 0.169, "static": 0.083, "dynamic": 0.109, "int4": 0.111},
    depth=4,
)
_I8MM_RATES = _DOT_RATES._replace(
    name="Arm with i8mm", product={**_DOT_RATES.product, "static": 0.045, "dynamic": 0.06, "int4": 0.062}, depth=8
)

_BY_TIME = Thrift(0.93, 0.05, 1.0)
# A count of instructions sees no caches, so a smaller gain may be none on a phone. Nor does it see what threads cost,
# so those prices only decide near ties.
_BY_COUNT = Thrift(0.85, 0.5, 0.5, 0.05)
_ARMV8_2 = Feature.NEON | Feature.FLOAT16
_FP32, _FP16, _INT8 = Datatype.FP32, Datatype.FP16, Datatype.QINT8

CPUS = {
    # Few lowerings gain 15% with AVX-512, but the default must not lose there.
    "any": Cpu(
        Feature.NONE, "", "", {_FP32: (_NEON, _AVX2)}, (_DOT_RATES, _AVX2_RATES), Thrift(0.85, 0.5, 0.04), _AVX512
    ),
    "armv8": Cpu(Feature.NEON, "asimd", "cortex-a53", {_FP32: (_NEON,)}, (_NEON_RATES,), _BY_COUNT),
    "armv8.2": Cpu(
        _ARMV8_2,
        "asimddp",
        "cortex-a76",
        {_FP32: (_NEON,), _FP16: (_NEON_HALF,), _INT8: (_NEON_DOT,)},
        (_DOT_RATES,),
        _BY_COUNT,
    ),
    "armv8.6": Cpu(
        _ARMV8_2 | Feature.I8MM,
        "i8mm",
        "max",
        {_FP32: (_NEON,), _FP16: (_NEON_HALF,), _INT8: (_NEON_I8MM,)},
        (_I8MM_RATES,),
        _BY_COUNT,
    ),
    # A matrix unit speeds up the products that a candidate saves, and not the copies that it adds.
    "armv9.2": Cpu(_ARMV8_2 | Feature.I8MM | Feature.SME2, "sme2", "max", {}, (_I8MM_RATES,), _BY_COUNT),
    "avx2": Cpu(Feature.NONE, "avx2", "", {_FP32: (_AVX2,)}, (_AVX2_RATES,), _BY_TIME),
    "avx512": Cpu(Feature.NONE, "avx512f", "", {_FP32: (_AVX512,)}, (_AVX512_RATES,), _BY_TIME),
}
