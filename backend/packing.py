"""The stored form of a filter and its bias: element type, scales, bytes and key."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import torch

from xnnlower.backend.ir import Node
from xnnlower.backend.passes.int8 import channel_scales, fits_int4
from xnnlower.backend.passes.operands import bias_of, filter_of, output_axis
from xnnlower.backend.weights import Weights, raw_bytes, spread
from xnnlower.serialization.graph import Datatype, Named, Op, PerChannel, PerGroup, PerTensor, Quantization, Value

_FLOATS = {torch.float32: Datatype.FP32, torch.float16: Datatype.FP16}


class Stored(NamedTuple):
    data: bytes
    external_tag: str | None


class Packer:
    """Collects one delegate's named data."""

    def __init__(self) -> None:
        self.named_data: dict[str, Stored] = {}
        self._by_digest: dict[bytes, bytes] = {}

    def values(self, layer: Node, transposed: bool) -> list[Value]:
        """The values of the layer's filter and, if it has one, its bias."""
        filter, bias, source = filter_of(layer), bias_of(layer), layer.source.type
        # The runtime's weight cache finds packed weights by key alone, so keys cover all that packing depends on.
        use = repr((layer.op, layer.params, layer.flags, transposed, source, layer.type, layer.inputs[1].shape))
        tag = filter.external_tag
        if filter.scales is None or layer.op is Op.BatchMatrixMultiply:
            values = filter.real() if layer.op is Op.BatchMatrixMultiply else _as_stored(filter)
            values = values.T if transposed else values
            results = [self._value(_FLOATS[values.dtype], values, values.shape, use, tag)]
            if bias is not None:
                bias = bias.half() if layer.type.datatype is Datatype.FP16 else bias
                results.append(self._value(_FLOATS[bias.dtype], bias, bias.shape, use, tag))
            return results

        scales, values = channel_scales(layer), filter.values
        is_int4 = layer.op is Op.FullyConnected and fits_int4(filter)
        quantization: Quantization
        if scales is None:
            blocks = spread(filter.scales, (values.shape[0], filter.scales.shape[1]))
            named = self._named(blocks.bfloat16(), "", tag)
            datatype, quantization = Datatype.QBINT4, PerGroup(named, 0, values.shape[1] // blocks.shape[1])
        else:
            named = self._named(scales, "", tag)
            datatype = Datatype.QCINT4 if is_int4 else Datatype.QCINT8
            quantization = PerChannel(named, output_axis(layer))
        use += named.key
        results = [self._value(datatype, _nibbles(values) if is_int4 else values, values.shape, use, tag, quantization)]
        if bias is not None and isinstance(source.quantization, PerTensor) and scales is not None:
            steps = scales * source.quantization.scale
            integers = (bias.double() / steps).round().int()
            per_channel = PerChannel(self._named(steps, "", tag), 0)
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
        quantization: Quantization | None = None,
    ) -> Value:
        return Value(datatype, tuple(shape), self._named(data, use, tag), quantization)

    def _named(self, values: torch.Tensor, use: str, tag: str | None) -> Named:
        """Keys that differ only in their use share one copy of the bytes in the file."""
        data = raw_bytes(values)
        digest = hashlib.sha256(data).digest()
        key = hashlib.sha256(digest + repr((use, tag)).encode()).hexdigest()[:32]
        self.named_data[key] = Stored(self._by_digest.setdefault(digest, data), tag)
        return Named(key, len(data))


def _as_stored(filter: Weights) -> torch.Tensor:
    """float16 stays, and bfloat16 becomes it where that loses nothing that float32 arithmetic would keep.

    XNNPACK's own bfloat16 linear crashes the stock runtime at load on a CPU without a kernel for it.
    """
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
