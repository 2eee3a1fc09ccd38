"""What a part costs in each precision: its time on a target, and its bytes.

AVX2's prices are nanoseconds on a Zen 3 core, and Arm's are instructions under the emulator, both from single layers.
Those for i8mm and AVX-512 are derived from them, and were not measured.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from xnnlower.backend.reading.calls import arguments_of
from xnnlower.backend.target import Feature, Target
from xnnlower.quantization.graph.parts import Kind, Part
from xnnlower.quantization.rounding.forms import GROUP_SIZE, computes_in_half

_BITS = {"float32": 32, "float16": 16, "static": 8, "dynamic": 8, "int8": 8, "int4": 4}
_MIXED_CHANNELS = 16
# A float convolution's time, as a share of that of a linear with as many products.
_WINOGRAD, _UNROLLED = 0.62, 1.15


class Prices(NamedTuple):
    product: Mapping[str, float]  # One multiply-add, by precision.
    depthwise: Mapping[str, float]
    depth: int  # An integer kernel pads the channels of each tap to a multiple of this.
    direct: float  # XNNPACK's own float convolution, as a share of a linear.
    conversion: float  # One element, to or from 8 or 16 bits.
    byte: float  # Of a weight, which comes from memory.

    def time(self, part: Part, precision: str, elements: Mapping[fx.Node, float], target: Target) -> float:
        """Without the conversions around a static part, which depend on its neighbours."""
        if not part.is_layer:
            return 0.0
        written = sum(elements[node] for node in part.nodes)
        read = sum(elements[node.all_input_nodes[0]] for node in part.nodes)
        products = part.weight.numel() * (read if part.kind is Kind.TRANSPOSED else written) / len(part.weight)
        arithmetic = "float32" if precision == "float16" and not computes_in_half(target) else precision
        rate = (self.depthwise if part.kind is Kind.DEPTHWISE else self.product)[arithmetic]
        if precision.startswith("float") and part.kind in (Kind.CONVOLUTION, Kind.TRANSPOSED):
            rate *= self._convolution_share(part, target)
        elif part.kind is Kind.CONVOLUTION and not _is_plain_product(part):
            rate *= 1 + -part.weight.shape[1] % self.depth / part.weight.shape[1]
        # Dynamic rounding reads its input twice, and a change of basis scales and mixes it.
        converted = {"float16": read + written, "dynamic": 2 * read, "int4": 3 * read}.get(arithmetic, 0)
        mixing = read * _MIXED_CHANNELS * self.product["float32"] * (precision == "int4")
        loading = len(part.nodes) * stored_bytes(part, precision, target) * self.byte
        return products * rate + converted * self.conversion + mixing + loading

    def _convolution_share(self, layer: Part, target: Target) -> float:
        arguments, taps = arguments_of(layer.nodes[0]), layer.weight.shape[2:]
        if _is_plain_product(layer):
            return 1.0
        is_fixed = all(isinstance(size, int) for size in layer.nodes[0].meta["val"].shape[2:])
        has_lowerings = target.cpu != "any" and not target.has(Feature.SME2) and layer.kind is Kind.CONVOLUTION
        if not (has_lowerings and is_fixed and arguments["groups"] == 1):
            return self.direct
        is_winograd = taps == (3, 3) and set(arguments["stride"]) == {1} and layer.weight.shape[1] >= 16
        return _WINOGRAD if is_winograd else min(_UNROLLED, self.direct)


def _is_plain_product(convolution: Part) -> bool:
    """Whether its windows tile the image, as those of a 1x1 convolution or a patch embedding do."""
    return list(convolution.weight.shape[2:]) == list(arguments_of(convolution.nodes[0])["stride"])


_AVX2 = Prices(
    {"float32": 0.025, "static": 0.0225, "dynamic": 0.021, "int4": 0.016},
    {"float32": 0.065, "static": 0.108},
    depth=8,
    direct=2.3,
    conversion=0.13,
    byte=0.03,
)
_AVX512 = _AVX2._replace(product={"float32": 0.014, "static": 0.006, "dynamic": 0.006, "int4": 0.006}, direct=1.0)
_NEON = Prices(
    {"float32": 0.318, "static": 0.25, "dynamic": 0.31, "int4": 0.5},
    {"float32": 0.905, "float16": 0.5, "static": 0.823},
    depth=8,
    direct=1.0,
    conversion=1.1,
    byte=0.5,
)
_DOT = _NEON._replace(
    product={"float32": 0.318, "float16": 0.169, "static": 0.083, "dynamic": 0.109, "int4": 0.111}, depth=4
)
_I8MM = _DOT._replace(product={**_DOT.product, "static": 0.045, "dynamic": 0.06, "int4": 0.062}, depth=8)
_BY_CPU = {"any": [_DOT, _AVX2], "armv8": [_NEON], "armv8.2": [_DOT], "avx2": [_AVX2], "avx512": [_AVX512]}


def prices_for(target: Target) -> list[Prices]:
    """Those of every CPU that the target stands for."""
    return _BY_CPU.get(target.cpu, [_I8MM])


def stored_bytes(part: Part, precision: str, target: Target) -> float:
    bits = _BITS[precision] + 32 / GROUP_SIZE * (part.kind is Kind.TABLE and precision == "int4")
    if precision == "float16" and part.weight.shape[2:].numel() > 1 and not target.has_runtime("1.5"):
        bits = 32  # Older runtimes refuse such a filter in float16.
    return part.weight.numel() * bits / 8
