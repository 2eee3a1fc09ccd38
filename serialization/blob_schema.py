"""The flatbuffer inside an XNNPACK delegate's blob. Names and order are those of ExecuTorch's schema.fbs."""

from dataclasses import dataclass
from functools import cached_property

from xnnlower.serialization import graph
from xnnlower.serialization.flatbuffer import FLOAT, INT, SHORT, UINT, ULONG, Kind, String, Table, Union, Vector
from xnnlower.serialization.graph import Op

IDENTIFIER = b"XN01"
NO_ID = 0xFFFFFFFF
NAMED_OFFSET = 2**64 - 1
EXTERNAL_INPUT = 1
EXTERNAL_OUTPUT = 2

# Our typed parameters use one vocabulary for every kind of window.
_PARAM_NAMES = {
    "pooling_height": "kernel_height",
    "pooling_width": "kernel_width",
    "subsampling_height": "stride_height",
    "subsampling_width": "stride_width",
}


@dataclass(frozen=True)
class NodeLayout:
    """How the fields of a node's table divide into inputs, outputs and typed parameters."""

    table: Table
    params: type[graph.Params] | None = None

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.fields if name.endswith("_id") and name not in self.outputs)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.fields if name.endswith("_id") and name.startswith("output"))

    @cached_property
    def attributes(self) -> dict[str, str]:
        """Table field -> attribute of `params`."""
        structural = {*self.inputs, *self.outputs, "flags", "num_dims"}
        return {name: _PARAM_NAMES.get(name, name) for name in self.table.fields if name not in structural}

    @cached_property
    def counted_vector(self) -> str | None:
        """The vector whose length `num_dims` repeats, in the tables that have that field."""
        return next(iter(self.attributes)) if "num_dims" in self.table.fields else None


def _uints(names: str) -> dict[str, Kind]:
    return dict.fromkeys(names.split(), UINT)


_UINTS = Vector(UINT)
_PADDINGS = _uints("padding_top padding_right padding_bottom padding_left")
_ONE_TO_ONE = _uints("input_id output_id flags")
_WEIGHTED = _uints("input1_id filter_id bias_id output_id flags")

_UNARY = NodeLayout(Table("_XNNNode1x1", _ONE_TO_ONE))
_BINARY = NodeLayout(Table("_XNNNode2x1", _uints("input1_id input2_id output_id flags")))
_CONCATENATE = NodeLayout(
    Table("_XNNCat", _uints("axis input1_id input2_id input3_id input4_id output_id flags input5_id")),
    graph.Concatenate,
)
_CONVOLUTION = NodeLayout(
    Table(
        "_XNNNodeConv",
        _PADDINGS
        | _uints("kernel_height kernel_width subsampling_height subsampling_width dilation_height dilation_width")
        | _uints("group_input_channels group_output_channels groups adjustment_height adjustment_width")
        | _WEIGHTED,
    ),
    graph.Convolution,
)
_POOLING = NodeLayout(
    Table(
        "_XNNPooling2D",
        _PADDINGS
        | _uints("pooling_height pooling_width stride_height stride_width dilation_height dilation_width")
        | _ONE_TO_ONE,
    ),
    graph.Pooling,
)


def _one_to_one(name: str, params: type[graph.Params], **fields: Kind) -> NodeLayout:
    return NodeLayout(Table(name, fields | _ONE_TO_ONE), params)


NODE_LAYOUTS: dict[Op, NodeLayout] = {
    **dict.fromkeys(graph.UNARY - {Op.ELU, Op.LeakyReLU}, _UNARY),
    **dict.fromkeys((Op.Convert, Op.Copy, Op.Softmax, Op.GlobalAvgPooling2d), _UNARY),
    **dict.fromkeys(graph.BINARY | {Op.BatchMatrixMultiply}, _BINARY),
    **dict.fromkeys(graph.CONCATENATIONS, _CONCATENATE),
    **dict.fromkeys(graph.CONVOLUTIONS, _CONVOLUTION),
    Op.AvgPooling2d: _POOLING,
    Op.MaxPooling2d: _POOLING,
    Op.ArgMaxPooling2d: NodeLayout(
        Table(
            "XNNArgMaxPooling2d",
            _PADDINGS | _uints("pooling_height pooling_width input_id output_value_id output_index_id flags"),
        ),
        graph.ArgMaxPooling,
    ),
    Op.FullyConnected: NodeLayout(Table("XNNFullyConnected", _WEIGHTED)),
    Op.ELU: _one_to_one("XNNELU", graph.Elu, alpha=FLOAT),
    Op.LeakyReLU: _one_to_one("XNNLeakyReLU", graph.LeakyRelu, negative_slope=FLOAT),
    Op.StaticTranspose: _one_to_one("XNNStaticTranspose", graph.Transpose, num_dims=UINT, perm=_UINTS),
    Op.StaticReshape: _one_to_one("XNNStaticReshape", graph.Reshape, num_dims=UINT, new_shape=_UINTS),
    Op.StaticSlice: _one_to_one("XNNStaticSlice", graph.Slice, num_dims=UINT, offsets=_UINTS, sizes=_UINTS),
    Op.StaticResizeBilinear2D: _one_to_one("XNNStaticResizeBilinear2D", graph.Resize, new_height=UINT, new_width=UINT),
    Op.StaticConstantPad: _one_to_one(
        "XNNStaticConstantPad", graph.Pad, pre_paddings=_UINTS, post_paddings=_UINTS, padding_value=FLOAT
    ),
}

PER_CHANNEL, PER_TENSOR, PER_TOKEN, PER_GROUP = 1, 2, 3, 4
_SCALE_BUFFER = _uints("scale_buffer_idx num_scales")
_QUANTIZATION = Union(
    "XNNQuantParams",
    {
        PER_CHANNEL: Table("PerChannelQuant", {"scale": Vector(FLOAT), "channel_dim": INT, **_SCALE_BUFFER}),
        PER_TENSOR: Table("PerTensorQuant", {"scale": FLOAT, "zero_point": INT}),
        PER_TOKEN: Table("PerTokenDynamicQuant", {"num_nonbatch_dims": INT}),
        PER_GROUP: Table(
            "PerChannelGroupQuant",
            {"scale": Vector(FLOAT), "channel_dim": INT, "group_size": INT, "scale_bf16": None, **_SCALE_BUFFER},
        ),
    },
)

PLAIN_VALUE, QUANTIZED_VALUE = 1, 2
_TENSOR = Table(
    "XNNTensorValue",
    {"datatype": SHORT, "num_dims": UINT, "dims": _UINTS, **_uints("constant_buffer_idx external_id flags id_out")},
)
_QUANTIZED_TENSOR = Table("XNNQuantizedTensorValue", {"tensor_value": _TENSOR, "quant_params": _QUANTIZATION})
_VALUE = Table(
    "XValue", {"xvalue_union": Union("XValueUnion", {PLAIN_VALUE: _TENSOR, QUANTIZED_VALUE: _QUANTIZED_TENSOR})}
)

_NODE = Table(
    "XNode",
    {
        "xnode_union": Union("XNodeUnion", {op: layout.table for op, layout in NODE_LAYOUTS.items()}),
        "debug_handle": UINT,
        "output_min_max": Table("OutputMinMax", {"output_min": FLOAT, "output_max": FLOAT}),
    },
)

GRAPH = Table(
    "XNNGraph",
    {
        "version": String(),
        "xnodes": Vector(_NODE),
        "xvalues": Vector(_VALUE),
        "num_externs": UINT,
        "input_ids": _UINTS,
        "output_ids": _UINTS,
        "constant_buffer": None,
        "mem_buffer_sizes": None,
        "constant_data": Vector(Table("ConstantDataOffset", {"offset": ULONG, "size": ULONG, "named_key": String()})),
    },
)
