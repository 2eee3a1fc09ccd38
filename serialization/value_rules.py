"""What a value must satisfy on its own: its size, its quantization and the length of its constants."""

import math

from xnnlower.serialization.errors import require
from xnnlower.serialization.graph import MAX_RANK, Datatype, PerChannel, PerGroup, PerTensor, PerToken, Shape, Value
from xnnlower.serialization.limits import MAX_ELEMENTS
from xnnlower.serialization.shapes import fits_element_limit

_BITS = {
    **dict.fromkeys((Datatype.FP32, Datatype.INT32, Datatype.QINT32, Datatype.QCINT32), 32),
    **dict.fromkeys((Datatype.FP16, Datatype.BF16), 16),
    **dict.fromkeys((Datatype.QINT8, Datatype.QUINT8, Datatype.QCINT8, Datatype.QDINT8), 8),
    **dict.fromkeys((Datatype.QCINT4, Datatype.QBINT4), 4),
}
_QUANTIZATION = {
    **dict.fromkeys((Datatype.QINT8, Datatype.QUINT8, Datatype.QINT32), PerTensor),
    **dict.fromkeys((Datatype.QCINT8, Datatype.QCINT32, Datatype.QCINT4), PerChannel),
    Datatype.QBINT4: PerGroup,
    Datatype.QDINT8: PerToken,
}
_ZERO_POINTS = {Datatype.QINT8: range(-128, 128), Datatype.QUINT8: range(256), Datatype.QINT32: range(1)}
_SMALLEST_SCALE = 2.0**-126
_LARGEST_SCALE = (2 - 2.0**-23) * 2.0**127


def byte_size(datatype: Datatype, shape: Shape) -> int:
    """The bytes that a tensor fills. Each row of 4-bit values is padded to a whole byte."""
    row_bits = math.prod(shape[-1:]) * _BITS[datatype]
    return math.prod(shape[:-1]) * -(-row_bits // 8)


def check_value(value: Value) -> None:
    require(len(value.dims) <= MAX_RANK, f"its rank is {len(value.dims)}, and XNNPACK's highest is {MAX_RANK}")
    require(min(value.dims, default=0) >= 0, "it has a negative size")
    require(fits_element_limit(value.dims), f"it has more than {MAX_ELEMENTS} elements")
    if value.constant is not None:
        needed = byte_size(value.datatype, value.dims)
        # Longer is allowed: for a buffer that is a view, the stock partitioner stores all of the storage.
        require(value.constant.size >= needed, f"it needs {needed} bytes, and its constant has {value.constant.size}")
    expected = _QUANTIZATION.get(value.datatype, type(None))
    require(isinstance(value.quantization, expected), f"{value.datatype.name} has the wrong kind of quantization")
    match value.quantization:
        case PerTensor(scale, zero_point):
            _check_scale(scale)
            require(zero_point in _ZERO_POINTS[value.datatype], f"the zero point {zero_point} is out of range")
        case PerToken(num_nonbatch_dims):
            require(value.constant is None, "a constant can't be quantized at run time")
            require(1 <= num_nonbatch_dims <= len(value.dims), f"it can't share a scale over {num_nonbatch_dims} axes")
        case PerChannel(_, channel_dim) as quantization:
            require(0 <= channel_dim < len(value.dims), f"there is no channel axis {channel_dim}")
            _check_scales(value, quantization, value.dims[channel_dim])
        case PerGroup(_, channel_dim, group_size) as quantization:
            require(len(value.dims) == 2 and channel_dim == 0, "groups need a matrix with its channels first")
            fits = group_size > 0 and group_size % 32 == 0 and value.dims[1] % group_size == 0
            require(fits, f"the group size {group_size} must be a multiple of 32 that divides {value.dims[1]}")
            _check_scales(value, quantization, math.prod(value.dims) // group_size)


def _check_scales(value: Value, quantization: PerChannel | PerGroup, needed: int) -> None:
    require(value.constant is not None, "only a constant can have several scales")
    if isinstance(quantization.scales, tuple):
        count = len(quantization.scales)
        for scale in quantization.scales:
            _check_scale(scale)
    else:
        count = quantization.scales.size // quantization.SCALE_BYTES
    require(count == needed, f"it needs {needed} scales, and has {count}")


def _check_scale(scale: float) -> None:
    require(_SMALLEST_SCALE <= scale <= _LARGEST_SCALE, f"the scale {scale} is not a positive, normal float32")
