"""The kinds of node and of value that our graph has beside the wire format's."""

import enum
from typing import NamedTuple

from xnnlower.serialization.graph import CONCATENATIONS, Datatype, Op, PerTensor, PerToken


class Virtual(enum.Enum):
    """Node kinds that the wire format lacks. Passes replace all but inputs, constants and indices."""

    INPUT = enum.auto()  # params: position in the delegate's argument list
    CONSTANT = enum.auto()  # params: Weights
    UNREAD = enum.auto()  # A constant that is not computed yet. params: a function that returns its Weights
    ZEROS = enum.auto()  # Zeros along one dynamic axis. The emitter finds a tensor to measure them from.
    GATHER = enum.auto()  # inputs: data, constant indices. params: the axis
    FROM_END = enum.auto()  # A slice of a dynamic axis. params: the axis, and how many elements follow the slice
    DEQUANTIZE = enum.auto()  # inputs: constant integers, scales and zero points, one of each for a block
    FIRST_GREATEST = enum.auto()  # The index of the greatest element along the width. params: an ArgMaxPooling
    INDICES = enum.auto()  # The second result of the ArgMaxPooling2d that it reads.
    ORDERED = enum.auto()  # Finite values in the order of its input's, with NaN as the greatest.
    SETTLE = enum.auto()  # Passes 0 and 1, and turns NaN into one of them. params: which
    DYNAMIC_QUANTIZE = enum.auto()  # Lets a quantized linear or convolution quantize this input at run time.


class Type(NamedTuple):
    datatype: Datatype
    quantization: PerTensor | PerToken | None = None


FLOAT = Type(Datatype.FP32)
HALF = Type(Datatype.FP16)
BFLOAT = Type(Datatype.BF16)

MOVEMENT: frozenset[Op | Virtual] = frozenset(
    {Op.StaticReshape, Op.StaticTranspose, Op.StaticSlice, Op.StaticConstantPad, Virtual.FROM_END, *CONCATENATIONS}
)
