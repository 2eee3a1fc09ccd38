"""The graph that one delegate holds: typed nodes that refer to values by id."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

MAX_RANK = 6

TRANSPOSE_WEIGHTS = 0x1
SAME_PADDING = 0x4
ALIGN_CORNERS = 0x8
TRANSIENT_TABLE = 0x20  # A kernel's table of pointers is made anew in the workspace at each run, and not kept.
KEEP_DIMS = 0x40

# A slice's end is clamped to the axis, so this size reads "to the end" at any run-time length.
TO_THE_END = 2**31 - 1


class Datatype(enum.IntEnum):
    """Element types, numbered as in the schema. The C API numbers some of them differently."""

    FP32 = 1
    FP16 = 2
    QINT8 = 3
    QUINT8 = 4
    QINT32 = 5
    QCINT8 = 6
    QCINT32 = 7
    QCINT4 = 8
    QDINT8 = 9
    QBINT4 = 10
    INT32 = 12
    BF16 = 14


class Op(enum.IntEnum):
    """Node kinds, named and numbered as in the schema's union."""

    Add = 1
    FullyConnected = 2
    Softmax = 3
    Sigmoid = 4
    StaticTranspose = 5
    Clamp = 6
    Conv2d = 7
    Div = 8
    StaticResizeBilinear2D = 9
    StaticConstantPad = 10
    AvgPooling2d = 11
    Minimum = 12
    DepthwiseConv2d = 13
    MaxPooling2d = 14
    Multiply = 15
    Subtract = 16
    Floor = 17
    Convert = 18
    GlobalAvgPooling2d = 19
    StaticReshape = 20
    ArgMaxPooling2d = 21
    SquareRoot = 22
    Ceiling = 23
    Hardswish = 24
    LeakyReLU = 25
    Maximum = 26
    Negate = 27
    Square = 28
    ELU = 29
    Abs = 30
    PReLU = 31
    Concatenate2 = 32
    Concatenate3 = 33
    Concatenate4 = 34
    StaticSlice = 35
    BatchMatrixMultiply = 37
    Concatenate5 = 38
    ConvTranspose2d = 39
    ReciprocalSquareRoot = 40
    Log = 41
    Gelu = 42
    Tanh = 43
    Exp = 44
    Sin = 45
    Copy = 46
    Cos = 47
    ApproxGelu = 48  # ExecuTorch 1.6 and later: read, never written.


BINARY = frozenset({Op.Add, Op.Subtract, Op.Multiply, Op.Div, Op.Minimum, Op.Maximum, Op.PReLU})
UNARY = frozenset(
    {
        *(Op.Abs, Op.Negate, Op.Ceiling, Op.Floor, Op.Clamp, Op.Square, Op.SquareRoot, Op.ReciprocalSquareRoot),
        *(Op.Exp, Op.Log, Op.Sin, Op.Cos, Op.Tanh, Op.Sigmoid),
        *(Op.ELU, Op.LeakyReLU, Op.Hardswish, Op.Gelu, Op.ApproxGelu),
    }
)
CONVOLUTIONS = frozenset({Op.Conv2d, Op.DepthwiseConv2d, Op.ConvTranspose2d})
# Inputs are (input, filter) or (input, filter, bias). XNNPACK copies a constant filter and bias as it packs them.
WEIGHTED = CONVOLUTIONS | {Op.FullyConnected}
CONCATENATE_BY_COUNT = {2: Op.Concatenate2, 3: Op.Concatenate3, 4: Op.Concatenate4, 5: Op.Concatenate5}
CONCATENATIONS = frozenset(CONCATENATE_BY_COUNT.values())
COUNT_BY_CONCATENATE = {op: count for count, op in CONCATENATE_BY_COUNT.items()}
POOLINGS = frozenset({Op.AvgPooling2d, Op.MaxPooling2d})


@dataclass(frozen=True, kw_only=True)
class Padded:
    padding_top: int = 0
    padding_right: int = 0
    padding_bottom: int = 0
    padding_left: int = 0

    @property
    def has_padding(self) -> bool:
        return any((self.padding_top, self.padding_right, self.padding_bottom, self.padding_left))


@dataclass(frozen=True, kw_only=True)
class Window(Padded):
    """A window that slides over the height and width of an NHWC tensor."""

    kernel_height: int = 1
    kernel_width: int = 1
    stride_height: int = 1
    stride_width: int = 1
    dilation_height: int = 1
    dilation_width: int = 1

    @property
    def taps(self) -> int:
        return self.kernel_height * self.kernel_width

    @property
    def extent_height(self) -> int:
        """The rows that the dilated kernel spans. The stock partitioner writes dilation 0 for average pooling."""
        return (self.kernel_height - 1) * max(self.dilation_height, 1) + 1

    @property
    def extent_width(self) -> int:
        return (self.kernel_width - 1) * max(self.dilation_width, 1) + 1


@dataclass(frozen=True, kw_only=True)
class Pooling(Window):
    pass


@dataclass(frozen=True, kw_only=True)
class Convolution(Window):
    groups: int = 1
    group_input_channels: int
    group_output_channels: int
    adjustment_height: int = 0
    adjustment_width: int = 0


@dataclass(frozen=True, kw_only=True)
class ArgMaxPooling(Padded):
    kernel_height: int
    kernel_width: int


@dataclass(frozen=True)
class Transpose:
    perm: tuple[int, ...]


@dataclass(frozen=True)
class Reshape:
    new_shape: tuple[int, ...]  # At most one 0, which is inferred from the element count.


@dataclass(frozen=True)
class Slice:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]  # Offset 0 with size 0 is the whole axis.


@dataclass(frozen=True)
class Pad:
    pre_paddings: tuple[int, ...]
    post_paddings: tuple[int, ...]
    padding_value: float


@dataclass(frozen=True)
class Resize:
    new_height: int
    new_width: int


@dataclass(frozen=True)
class Concatenate:
    axis: int


@dataclass(frozen=True)
class Elu:
    alpha: float


@dataclass(frozen=True)
class LeakyRelu:
    negative_slope: float


Shape = tuple[int, ...]

Params = (
    Pooling | Convolution | ArgMaxPooling | Transpose | Reshape | Slice | Pad | Resize | Concatenate | Elu | LeakyRelu
)


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # Only ArgMaxPooling2d has two: values, then indices.
    params: Params | None = None
    flags: int = 0
    bounds: Bounds | None = None
    debug_handle: int = 0


@dataclass(frozen=True)
class Named:
    """A constant in the program's named data store."""

    key: str
    size: int


@dataclass(frozen=True)
class Inline:
    """A constant in the blob itself."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)


Constant = Named | Inline


@dataclass(frozen=True)
class PerTensor:
    scale: float
    zero_point: int


@dataclass(frozen=True)
class PerChannel:
    SCALE_BYTES: ClassVar[int] = 4

    scales: Constant | tuple[float, ...]  # float32
    channel_dim: int


@dataclass(frozen=True)
class PerGroup:
    SCALE_BYTES: ClassVar[int] = 2

    scales: Constant | tuple[float, ...]  # bfloat16 in a constant, float32 in a tuple
    channel_dim: int
    group_size: int


@dataclass(frozen=True)
class PerToken:
    """Quantized at run time, with one scale for the last `num_nonbatch_dims` axes."""

    num_nonbatch_dims: int


Quantization = PerTensor | PerChannel | PerGroup | PerToken


@dataclass(frozen=True)
class Value:
    datatype: Datatype
    dims: tuple[int, ...]  # For all but constants these are the example's sizes, and only the rank binds.
    constant: Constant | None = None
    quantization: Quantization | None = None

    @property
    def stored(self) -> list[Constant]:
        """Its constant, and that of its scales."""
        parts = self.constant, getattr(self.quantization, "scales", None)
        return [part for part in parts if isinstance(part, Constant)]


@dataclass(frozen=True)
class Source:
    """Where a node came from in the user's model."""

    op: str
    module: str
    line: str


UNKNOWN_SOURCE = Source("", "", "")


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # In dependency order.
    values: Mapping[int, Value]
    # Position in the delegate's argument list (inputs, then outputs) -> value id. An unused input has no entry.
    inputs: Mapping[int, int]
    outputs: Mapping[int, int]
    sources: Mapping[int, Source] = field(default_factory=dict)  # By debug handle.

    def source_of(self, node: Node) -> Source:
        return self.sources.get(node.debug_handle, UNKNOWN_SOURCE)
