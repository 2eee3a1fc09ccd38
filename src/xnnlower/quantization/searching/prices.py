"""What a part costs in each precision: its time on a CPU, and its bytes."""

from collections.abc import Mapping

from torch import fx

from xnnlower.backend.cpus import Feature, Rates
from xnnlower.backend.reading.calls import arguments_of
from xnnlower.backend.target import Target
from xnnlower.quantization.graph.parts import Kind, Part
from xnnlower.quantization.rounding.forms import GROUP_SIZE, computes_in_half

_BITS = {"float32": 32, "float16": 16, "static": 8, "dynamic": 8, "int8": 8, "int4": 4}
_MIXED_CHANNELS = 16
# A float convolution's time, as a share of that of a linear with as many products.
_WINOGRAD, _UNROLLED = 0.62, 1.15


def time_of(rates: Rates, part: Part, precision: str, elements: Mapping[fx.Node, float], target: Target) -> float:
    """Without the conversions around a static part, which depend on its neighbours."""
    if not part.is_layer:
        return 0.0
    written = sum(elements[node] for node in part.nodes)
    read = sum(elements[node.all_input_nodes[0]] for node in part.nodes)
    products = part.weight.numel() * (read if part.kind is Kind.TRANSPOSED else written) / len(part.weight)
    arithmetic = "float32" if precision == "float16" and not computes_in_half(target) else precision
    rate = (rates.depthwise if part.kind is Kind.DEPTHWISE else rates.product)[arithmetic]
    if precision.startswith("float") and part.kind in (Kind.CONVOLUTION, Kind.TRANSPOSED):
        rate *= _convolution_share(rates, part, target)
    elif part.kind is Kind.CONVOLUTION and not _is_plain_product(part):
        rate *= 1 + -part.weight.shape[1] % rates.depth / part.weight.shape[1]
    # Dynamic rounding reads its input twice, and a change of basis scales and mixes it.
    converted = {"float16": read + written, "dynamic": 2 * read, "int4": 3 * read}.get(arithmetic, 0)
    mixing = read * _MIXED_CHANNELS * rates.product["float32"] * (precision == "int4")
    loading = len(part.nodes) * stored_bytes(part, precision, target) * rates.byte
    return products * rate + converted * rates.conversion + mixing + loading


def _convolution_share(rates: Rates, layer: Part, target: Target) -> float:
    arguments, taps = arguments_of(layer.nodes[0]), layer.weight.shape[2:]
    if _is_plain_product(layer):
        return 1.0
    is_fixed = all(isinstance(size, int) for size in layer.nodes[0].meta["val"].shape[2:])
    has_lowerings = target.cpu != "any" and not target.has(Feature.SME2) and layer.kind is Kind.CONVOLUTION
    if not (has_lowerings and is_fixed and arguments["groups"] == 1):
        return rates.direct
    is_winograd = taps == (3, 3) and set(arguments["stride"]) == {1} and layer.weight.shape[1] >= 16
    return _WINOGRAD if is_winograd else min(_UNROLLED, rates.direct)


def _is_plain_product(convolution: Part) -> bool:
    """Whether its windows tile the image, as those of a 1x1 convolution or a patch embedding do."""
    return list(convolution.weight.shape[2:]) == list(arguments_of(convolution.nodes[0])["stride"])


def stored_bytes(part: Part, precision: str, target: Target) -> float:
    bits = _BITS[precision] + 32 / GROUP_SIZE * (part.kind is Kind.TABLE and precision == "int4")
    if precision == "float16" and part.weight.shape[2:].numel() > 1 and not target.has_runtime("1.5"):
        bits = 32  # Older runtimes refuse such a filter in float16.
    return part.weight.numel() * bits / 8
