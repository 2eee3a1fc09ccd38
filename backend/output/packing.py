"""The stored form of a filter and its bias: element type, scales, bytes and key."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import bias_of, channel_scales, filter_of, fits_int4, output_axis
from xnnlower.backend.ir.sizes import example
from xnnlower.backend.ir.weights import Weights, raw_bytes, spread
from xnnlower.serialization import graph as wire
from xnnlower.serialization.graph import Datatype, Inline, Named, Op, Value

_FLOATS = {torch.float32: Datatype.FP32, torch.float16: Datatype.FP16}
# Widening this share of the weights is cheaper than giving up the weight cache.
_NEGLIGIBLE = 0.05


class Stored(NamedTuple):
    data: bytes
    external_tag: str | None


def is_worth_inlining(constants: Sequence[Weights]) -> bool:
    """Whether a delegate should keep its float16 filters, which it can only do with no named data at all.

    On a CPU without float16 kernels, XNNPACK reports each filter that it widens to the weight cache, through a callback
    that ExecuTorch leaves uninitialized. A delegate without named data gets no cache.
    """
    half_bytes = sum(weights.values.nbytes for weights in constants if weights.is_half)
    is_external = any(weights.external_tag is not None for weights in constants)
    return not is_external and half_bytes > _NEGLIGIBLE * sum(weights.values.nbytes for weights in constants)


class Packer:
    """Stores one delegate's constants: in its blob, or else as named data with no float16 among it."""

    def __init__(self, inline: bool) -> None:
        self.named_data: dict[str, Stored] = {}
        self._inline = inline
        self._by_digest: dict[bytes, bytes] = {}
        self._first_keys: dict[bytes, Named] = {}  # By a filter's bytes.

    def values(self, layer: Node, transposed: bool) -> list[Value]:
        """The values of the layer's filter and, if it has one, its bias."""
        filter, *rest = self._packed(layer, transposed, bias_of(layer))
        own = filter.constant
        if (
            not isinstance(own, Named)
            or (first := self._first_keys.setdefault(self.named_data[own.key].data, own)) == own
        ):
            return [filter, *rest]
        # Loaded from a buffer, two keys with the same bytes have one address, and the weight cache takes one for the
        # other. So a later use gets bytes of its own: in its bias where that will do, which spares a second filter.
        if not _is_cached_by_bias(layer):
            return [self._marked(filter, own.key), *rest]
        if not rest:
            _, *rest = self._packed(layer, transposed, torch.zeros(example(layer.shape[-1])))
        return [dataclasses.replace(filter, constant=first), self._marked(rest[0], own.key)]

    def _marked(self, value: Value, mark: str) -> Value:
        """The value with `mark` after its bytes, where nothing reads it."""
        assert isinstance(value.constant, Named)
        data, tag = self.named_data[value.constant.key]
        return dataclasses.replace(value, constant=self._named(data + mark.encode(), "", tag))

    def _packed(self, layer: Node, transposed: bool, bias: torch.Tensor | None) -> list[Value]:
        filter, source = filter_of(layer), layer.source.type
        # The runtime's weight cache finds packed weights by key alone, so keys cover all that packing depends on.
        use = repr((layer.op, layer.params, layer.flags, transposed, source, layer.type, layer.inputs[1].shape))
        if bias is not None and not _is_cached_by_bias(layer):
            use += hashlib.sha256(raw_bytes(bias)).hexdigest()
        tag = filter.external_tag
        if filter.scales is None or layer.op is Op.BatchMatrixMultiply:
            values = _as_half(filter) if self._inline and layer.op is not Op.BatchMatrixMultiply else filter.real()
            values = values.T if transposed else values
            results = [self._value(_FLOATS[values.dtype], values, values.shape, use, tag)]
            if bias is not None:
                bias = bias.to(values.dtype) if layer.type.datatype is Datatype.FP16 else bias
                results.append(self._value(_FLOATS[bias.dtype], bias, bias.shape, use, tag))
            return results

        scales, values = channel_scales(layer), filter.values
        is_int4 = layer.op is Op.FullyConnected and not filter.stays_wide and fits_int4(filter)
        quantization: wire.Quantization
        if scales is None:
            blocks = spread(filter.scales, (values.shape[0], filter.scales.shape[1]))
            stored_scales = self._stored(blocks.bfloat16(), "", tag)
            datatype, quantization = (
                Datatype.QBINT4,
                wire.PerGroup(stored_scales, 0, values.shape[1] // blocks.shape[1]),
            )
        else:
            stored_scales = self._stored(scales, "", tag)
            datatype = Datatype.QCINT4 if is_int4 else Datatype.QCINT8
            quantization = wire.PerChannel(stored_scales, output_axis(layer))
        use += stored_scales.key if isinstance(stored_scales, Named) else ""
        results = [self._value(datatype, _nibbles(values) if is_int4 else values, values.shape, use, tag, quantization)]
        if bias is not None and isinstance(source.quantization, wire.PerTensor) and scales is not None:
            steps = scales * source.quantization.scale
            integers = (bias.double() / steps).round().int()
            per_channel = wire.PerChannel(self._stored(steps, "", tag), 0)
            results.append(self._value(Datatype.QCINT32, integers, bias.shape, use, tag, per_channel))
        elif bias is not None:
            results.append(self._value(Datatype.FP32, bias, bias.shape, use, tag))
        return results

    def _value(
        self,
        datatype: Datatype,
        data: torch.Tensor,
        shape: torch.Size,
        use: str,
        tag: str | None,
        quantization: wire.Quantization | None = None,
    ) -> Value:
        return Value(datatype, tuple(shape), self._stored(data, use, tag), quantization)

    def _stored(self, values: torch.Tensor, use: str, tag: str | None) -> Named | Inline:
        """Keys that differ only in their use share one copy of the bytes in the file."""
        data = raw_bytes(values)
        return Inline(data) if self._inline else self._named(data, use, tag)

    def _named(self, data: bytes, use: str, tag: str | None) -> Named:
        digest = hashlib.sha256(data).digest()
        key = hashlib.sha256(digest + repr((use, tag)).encode()).hexdigest()[:32]
        self.named_data[key] = Stored(self._by_digest.setdefault(digest, data), tag)
        return Named(key, len(data))


def _is_cached_by_bias(layer: Node) -> bool:
    """Whether the weight cache tells layers apart by their bias too. Other kernels pack a bias without telling it."""
    is_float = layer.type == FLOAT and filter_of(layer).scales is None
    return layer.op is not Op.BatchMatrixMultiply and (is_float or isinstance(layer.type.quantization, wire.PerTensor))


def _as_half(filter: Weights) -> torch.Tensor:
    """float16 stays, and bfloat16 becomes it where that loses nothing that float32 arithmetic would keep."""
    if not filter.is_half:
        return filter.real()
    half = filter.values.half()
    fits = (
        filter.values.dtype == torch.float16 or (half - filter.real()).abs().max() <= filter.real().abs().max() / 2**20
    )
    return half if fits else filter.real()


def _nibbles(values: torch.Tensor) -> torch.Tensor:
    unsigned = (values + 8).to(torch.uint8)
    return unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)
