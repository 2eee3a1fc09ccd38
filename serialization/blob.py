"""A graph to and from the bytes of an `XnnpackBackend` delegate: header, flatbuffer, constants."""

import struct
from collections.abc import Sequence

from xnnlower.serialization import blob_schema as schema
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.flatbuffer import Record, decode, encode
from xnnlower.serialization.graph import (
    COUNT_BY_CONCATENATE,
    Bounds,
    Constant,
    Datatype,
    Graph,
    Inline,
    Named,
    Node,
    Op,
    PerChannel,
    PerGroup,
    PerTensor,
    PerToken,
    Quantization,
    Value,
)
from xnnlower.serialization.source_trailer import read_sources, write_sources

# Magic, header length, then the offset and size of the flatbuffer and of the constants.
_HEADER = struct.Struct("<4x4sHIIIQ")
_MAGIC = b"XH00"
_ALIGNMENT = 16


def write_blob(graph: Graph) -> bytes:
    """Serialize a graph. Equal graphs give equal bytes, and floats are rounded to float32."""
    constants = _ConstantWriter()
    arguments = _arguments_by_value(graph)
    values = [
        _value_record(value_id, value, arguments.get(value_id, (schema.NO_ID, 0)), constants)
        for value_id, value in sorted(graph.values.items())
    ]
    record = {
        "version": "0",
        "xnodes": [_node_record(node) for node in graph.nodes],
        "xvalues": values,
        "num_externs": max((*graph.inputs, *graph.outputs), default=-1) + 1,
        "input_ids": [value_id for _, value_id in sorted(graph.inputs.items())],
        "output_ids": [value_id for _, value_id in sorted(graph.outputs.items())],
        "constant_data": constants.entries,
    }
    flatbuffer = encode(schema.GRAPH, record, schema.IDENTIFIER)
    region = b"".join((*constants.chunks, write_sources(graph.sources)))
    start = _aligned(_HEADER.size)
    header = _HEADER.pack(_MAGIC, _HEADER.size, start, len(flatbuffer), start + _aligned(len(flatbuffer)), len(region))
    return b"".join((_padded(header), _padded(flatbuffer), region))


def read_blob(data: bytes | bytearray | memoryview) -> Graph:
    """Parse a blob, ours or the stock partitioner's. Call `verify` before trusting the graph in it."""
    flatbuffer, region = _split(memoryview(data))
    record = decode(schema.GRAPH, flatbuffer)
    constants, constants_end = _read_constants(record["constant_data"], region)
    values: dict[int, Value] = {}
    inputs: dict[int, int] = {}
    outputs: dict[int, int] = {}
    for entry in record["xvalues"]:
        tensor, value = _read_value(entry, constants)
        value_id, position = tensor["id_out"], tensor["external_id"]
        if value_id in values:
            raise FormatError(f"value {value_id} is defined twice")
        values[value_id] = value
        for flag, arguments in ((schema.EXTERNAL_INPUT, inputs), (schema.EXTERNAL_OUTPUT, outputs)):
            if not tensor["flags"] & flag:
                continue
            if position in arguments or position >= record["num_externs"]:
                raise FormatError(f"value {value_id} claims argument {position}, which is taken or does not exist")
            arguments[position] = value_id
    return Graph(
        nodes=tuple(_read_node(entry) for entry in record["xnodes"]),
        values=values,
        inputs=dict(sorted(inputs.items())),
        outputs=dict(sorted(outputs.items())),
        sources=read_sources(region[_aligned(constants_end) :]),
    )


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _padded(data: bytes) -> bytes:
    return data.ljust(_aligned(len(data)), b"\0")


class _ConstantWriter:
    """Gives each distinct constant one index. Index 0 stands for "not a constant"."""

    def __init__(self) -> None:
        self.entries: list[Record] = [{}]
        self.chunks: list[bytes] = []
        self._size = 0
        self._indices: dict[Constant | None, int] = {None: 0}

    def index(self, constant: Constant | None) -> int:
        if constant not in self._indices:
            self._indices[constant] = len(self.entries)
            if isinstance(constant, Named):
                self.entries.append({"offset": schema.NAMED_OFFSET, "size": constant.size, "named_key": constant.key})
            elif isinstance(constant, Inline):
                self.entries.append({"offset": self._size, "size": constant.size})
                self.chunks.append(_padded(constant.data))
                self._size += _aligned(constant.size)
        return self._indices[constant]


def _arguments_by_value(graph: Graph) -> dict[int, tuple[int, int]]:
    """Value id -> its position among the delegate's arguments, and its flags."""
    arguments: dict[int, tuple[int, int]] = {}
    for flag, positions in ((schema.EXTERNAL_INPUT, graph.inputs), (schema.EXTERNAL_OUTPUT, graph.outputs)):
        for position, value_id in positions.items():
            if value_id in arguments:
                raise FormatError(f"value {value_id} is two of the delegate's arguments; copy it into one of them")
            arguments[value_id] = (position, flag)
    return arguments


def _node_record(node: Node) -> Record:
    layout = schema.NODE_LAYOUTS[node.op]
    fields: Record = dict.fromkeys(layout.inputs, schema.NO_ID)
    fields.update(zip(layout.inputs, node.inputs, strict=False))
    fields.update(zip(layout.outputs, node.outputs, strict=True))
    fields.update((name, getattr(node.params, attribute)) for name, attribute in layout.attributes.items())
    fields["flags"] = node.flags
    if layout.counted_vector:
        fields["num_dims"] = len(fields[layout.counted_vector])
    bounds = node.bounds and {"output_min": node.bounds.low, "output_max": node.bounds.high}
    return {"xnode_union": (node.op, fields), "debug_handle": node.debug_handle, "output_min_max": bounds}


def _value_record(value_id: int, value: Value, argument: tuple[int, int], constants: _ConstantWriter) -> Record:
    position, flags = argument
    tensor = {
        "datatype": value.datatype,
        "num_dims": len(value.dims),
        "dims": value.dims,
        "constant_buffer_idx": constants.index(value.constant),
        "external_id": position,
        "flags": flags,
        "id_out": value_id,
    }
    if value.quantization is None:
        return {"xvalue_union": (schema.PLAIN_VALUE, tensor)}
    quantized = {"tensor_value": tensor, "quant_params": _quantization_record(value.quantization, constants)}
    return {"xvalue_union": (schema.QUANTIZED_VALUE, quantized)}


def _quantization_record(quantization: Quantization, constants: _ConstantWriter) -> tuple[int, Record]:
    if isinstance(quantization, PerTensor):
        return schema.PER_TENSOR, {"scale": quantization.scale, "zero_point": quantization.zero_point}
    if isinstance(quantization, PerToken):
        return schema.PER_TOKEN, {"num_nonbatch_dims": quantization.num_nonbatch_dims}
    fields: Record = {"channel_dim": quantization.channel_dim, "scale": quantization.scales}
    if not isinstance(quantization.scales, tuple):
        # ExecuTorch dereferences the vector even when the scales are elsewhere, so it is written empty.
        fields["scale"] = ()
        fields["scale_buffer_idx"] = constants.index(quantization.scales)
        fields["num_scales"] = quantization.scales.size // quantization.SCALE_BYTES
    if isinstance(quantization, PerChannel):
        return schema.PER_CHANNEL, fields
    return schema.PER_GROUP, fields | {"group_size": quantization.group_size}


def _split(blob: memoryview) -> tuple[memoryview, memoryview]:
    """The flatbuffer and the constants region."""
    if len(blob) < _HEADER.size or blob[4:8] != _MAGIC:
        raise FormatError(f"not an XNNPACK delegate blob: it has no {_MAGIC.decode()} header")
    _, _, start, size, constants_start, constants_size = _HEADER.unpack_from(blob)
    if not start + size <= constants_start <= len(blob) - constants_size:
        raise FormatError(f"the blob is damaged or cut short: its header does not fit its {len(blob)} bytes")
    flatbuffer = blob[start : start + size]
    if bytes(flatbuffer[4:8]) not in (schema.IDENTIFIER, b"XN00"):
        raise FormatError(f"the blob's graph has the unknown format {bytes(flatbuffer[4:8])!r}")
    return flatbuffer, blob[constants_start : constants_start + constants_size]


def _read_constants(entries: Sequence[Record], region: memoryview) -> tuple[list[Constant], int]:
    """The constants from index 1 on, and where the last inline one ends."""
    constants: list[Constant] = []
    end = total = 0
    for entry in entries[1:]:
        offset, size = entry["offset"], entry["size"]
        if entry["named_key"] is not None:
            constants.append(Named(entry["named_key"], size))
            continue
        end = max(end, offset + size)
        total += size
        if max(end, total) > len(region):
            raise FormatError("the blob's constants overlap or lie outside it")
        constants.append(Inline(bytes(region[offset : offset + size])))
    return constants, end


def _constant_at(index: int, constants: Sequence[Constant]) -> Constant | None:
    if index > len(constants):
        raise FormatError(f"a value refers to constant {index}, but the blob has {len(constants)}")
    return constants[index - 1] if index else None


def _read_node(record: Record) -> Node:
    tag, fields = record["xnode_union"]
    if fields is None:
        raise FormatError(f"the blob has a node of unknown kind {tag}")
    op = Op(tag)
    layout = schema.NODE_LAYOUTS[op]
    # The fields past a concatenation's own count are never read, and may hold anything.
    inputs = [fields[name] for name in layout.inputs[: COUNT_BY_CONCATENATE.get(op)]]
    if inputs[-1] == schema.NO_ID:
        inputs.pop()
    attributes = {attribute: fields[name] for name, attribute in layout.attributes.items()}
    bounds = record["output_min_max"]
    return Node(
        op=op,
        inputs=tuple(inputs),
        outputs=tuple(fields[name] for name in layout.outputs),
        params=layout.params(**attributes) if layout.params else None,
        flags=fields["flags"],
        bounds=Bounds(bounds["output_min"], bounds["output_max"]) if bounds else None,
        debug_handle=record["debug_handle"],
    )


def _read_value(record: Record, constants: Sequence[Constant]) -> tuple[Record, Value]:
    """The tensor's table, which also holds its id and role, and the value."""
    tag, tensor = record["xvalue_union"]
    quantization = None
    if tag == schema.QUANTIZED_VALUE:
        quantization = _read_quantization(tensor["quant_params"], constants)
        tensor = tensor["tensor_value"]
    if tensor is None:
        raise FormatError("the blob has a value that is not a tensor")
    try:
        datatype = Datatype(tensor["datatype"])
    except ValueError:
        raise FormatError(f"value {tensor['id_out']} has the unknown datatype {tensor['datatype']}") from None
    return tensor, Value(datatype, tensor["dims"], _constant_at(tensor["constant_buffer_idx"], constants), quantization)


def _read_quantization(union: tuple[int, Record | None], constants: Sequence[Constant]) -> Quantization:
    tag, fields = union
    if fields is None:
        raise FormatError(f"the blob has a quantization of unknown kind {tag}")
    if tag == schema.PER_TENSOR:
        return PerTensor(fields["scale"], fields["zero_point"])
    if tag == schema.PER_TOKEN:
        return PerToken(fields["num_nonbatch_dims"])
    scales = _constant_at(fields["scale_buffer_idx"], constants) or fields["scale"]
    if tag == schema.PER_CHANNEL:
        return PerChannel(scales, fields["channel_dim"])
    return PerGroup(scales, fields["channel_dim"], fields["group_size"])
