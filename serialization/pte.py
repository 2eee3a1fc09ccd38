"""Reads ExecuTorch's .pte programs and .ptd data files. Blobs and weights are views of the file, not copies."""

import math
import mmap
import os
import struct
from collections.abc import Sequence
from typing import TypeVar

from xnnlower.serialization import pte_schema as schema
from xnnlower.serialization.blob import read_blob
from xnnlower.serialization.errors import FormatError, require
from xnnlower.serialization.flatbuffer import Record, decode
from xnnlower.serialization.graph import Graph
from xnnlower.serialization.limits import MAX_PROGRAM_RANK
from xnnlower.serialization.program import (
    CONTEXT_SPEC,
    XNNPACK_BACKEND,
    ControlFlow,
    Delegate,
    DelegateCall,
    Dynamism,
    Instruction,
    KernelCall,
    Method,
    OperatorList,
    Program,
    ProgramValue,
    Tensor,
)

PathOrBytes = str | os.PathLike[str] | bytes | bytearray | memoryview

_T = TypeVar("_T")
_SCALARS = {schema.INT_VALUE: int, schema.BOOL_VALUE: bool, schema.DOUBLE_VALUE: float, schema.STRING_VALUE: str}

# Each header follows the flatbuffer's root offset and identifier, and gives the offset of the first segment.
_PROGRAM_HEADER = struct.Struct("<8x4s4x8xQ")
_DATA_HEADER = struct.Struct("<8x4s4x16xQ")

# Offset, signature, and what a file that has it is.
_FILE_KINDS = (
    (4, schema.PROGRAM_IDENTIFIER, "an ExecuTorch program (.pte)"),
    (4, schema.DATA_IDENTIFIER, "an ExecuTorch data file (.ptd), which holds only weights"),
    (4, b"ET", "an ExecuTorch program in a format version that this package does not know"),
    (4, b"BP", "an ExecuTorch bundled program (.bpte)"),
    (4, b"XH00", "a bare XNNPACK delegate blob"),
    (4, b"TFL3", "a LiteRT model (.tflite)"),
    (0, b"PK\x03\x04", "a zip archive, such as a .pt2 or .pt file, which must be lowered to ExecuTorch first"),
    (0, b"GGUF", "a GGUF model"),
    (8, b'{"', "a safetensors file"),
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
)


def read_pte(source: PathOrBytes) -> Program:
    """Parse a program, whether it is delegated fully, partly or not at all. Raises FormatError."""
    data = _open(source, schema.PROGRAM_IDENTIFIER, ".pte")
    record = decode(schema.PROGRAM, data)
    segments = _segments(data, record, _PROGRAM_HEADER, b"eh")
    methods = [_read_method(plan, record, segments) for plan in record["execution_plan"]]
    return Program({method.name: method for method in methods}, _named_data(record, segments))


def read_ptd(source: PathOrBytes) -> dict[str, memoryview]:
    """The weights of a data file, by key. Raises FormatError."""
    data = _open(source, schema.DATA_IDENTIFIER, ".ptd")
    record = decode(schema.DATA, data)
    return _named_data(record, _segments(data, record, _DATA_HEADER, b"FH"))


def _open(source: PathOrBytes, identifier: bytes, extension: str) -> memoryview:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        with open(name, "rb") as file:
            # Empty files and pipes can't be mapped.
            mappable = os.fstat(file.fileno()).st_size > 0
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mappable else file.read())
    else:
        name, data = "the data", memoryview(source)
    if data[4:8] != identifier:
        raise FormatError(f"{name} is not a {extension} file: {describe(bytes(data[:32]))}")
    return data


def xnnpack_graphs(method: Method) -> list[Graph]:
    return [read_blob(call.delegate.blob) for call in method.delegate_calls if call.delegate.backend == XNNPACK_BACKEND]


def describe(head: bytes) -> str:
    """What a file is, from its first 32 bytes."""
    for offset, signature, kind in _FILE_KINDS:
        if head.startswith(signature, offset):
            return f"it is {kind}"
    return f"it starts with {head[:12]!r}" if head else "it is empty"


def _at(items: Sequence[_T], index: int, what: str) -> _T:
    require(0 <= index < len(items), f"the file refers to {what} {index}, but has {len(items)}")
    return items[index]


def _part(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    missing = offset + size - len(data)
    require(size == 0 or missing <= 0, f"the file is damaged or cut short: {what} lacks its last {missing} bytes")
    return data[offset : offset + size]


def _segments(data: memoryview, record: Record, header: struct.Struct, magic: bytes) -> list[memoryview]:
    base = len(data)  # A file with no segment data has no header.
    if len(data) >= header.size and data[8:10] == magic:
        _, base = header.unpack_from(data)
    return [_part(data, base + entry["offset"], entry["size"], "a segment") for entry in record["segments"]]


def _named_data(record: Record, segments: Sequence[memoryview]) -> dict[str, memoryview]:
    return {entry["key"] or "": _at(segments, entry["segment_index"], "segment") for entry in record["named_data"]}


def _read_method(plan: Record, program: Record, segments: Sequence[memoryview]) -> Method:
    values = tuple(_read_value(entry, plan, program, segments) for entry in plan["values"])
    delegates = [_read_delegate(entry, program, segments) for entry in plan["delegates"]]
    operators = [".".join(filter(None, (entry["name"], entry["overload"]))) for entry in plan["operators"]]

    def checked(indices: tuple[int, ...]) -> tuple[int, ...]:
        for index in indices:
            _at(values, index, "value")
        return indices

    instructions: list[Instruction] = []
    for tag, call in (entry["instr_args"] for chain in plan["chains"] for entry in chain["instructions"]):
        if tag == schema.KERNEL_CALL:
            instructions.append(KernelCall(_at(operators, call["op_index"], "operator"), checked(call["args"])))
        elif tag == schema.DELEGATE_CALL:
            instructions.append(DelegateCall(_at(delegates, call["delegate_index"], "delegate"), checked(call["args"])))
        elif tag in (schema.MOVE_CALL, schema.JUMP_FALSE_CALL):
            instructions.append(ControlFlow(checked(tuple(call.values()))))
        else:
            require(tag == schema.FREE_CALL, f"the file has an instruction of unknown kind {tag}")
    ends, planned = (checked(plan["inputs"]), checked(plan["outputs"])), sum(plan["non_const_buffer_sizes"][1:])
    return Method(plan["name"] or "", values, *ends, tuple(instructions), planned)


def _read_delegate(record: Record, program: Record, segments: Sequence[memoryview]) -> Delegate:
    reference = record["processed"]
    require(reference is not None, "a delegate has no data")
    if reference["location"] == schema.INLINE_BLOB:
        blob = _at(program["backend_delegate_data"], reference["index"], "inline blob")["data"] or memoryview(b"")
    else:
        blob = _at(segments, reference["index"], "segment")
    specs = {spec["key"]: spec["value"] for spec in record["compile_specs"]}
    return Delegate(record["id"] or "", blob, bytes(specs.get(CONTEXT_SPEC) or b""))


def _read_value(record: Record, plan: Record, program: Record, segments: Sequence[memoryview]) -> ProgramValue:
    tag, fields = record["val"]
    if tag == schema.TENSOR_VALUE:
        return _read_tensor(fields, plan, program, segments)
    if tag in _SCALARS:
        (value,) = fields.values()
        return "" if value is None else _SCALARS[tag](value)
    if tag in (schema.TENSOR_LIST, schema.OPTIONAL_TENSOR_LIST):
        return OperatorList(fields["items"])
    return None if tag == schema.NULL_VALUE else OperatorList()


def _read_tensor(record: Record, plan: Record, program: Record, segments: Sequence[memoryview]) -> Tensor:
    sizes, dim_order = record["sizes"], record["dim_order"]
    require(record["scalar_type"] in schema.DTYPES, f"a tensor has the unknown dtype {record['scalar_type']}")
    require(record["shape_dynamism"] in list(Dynamism), "a tensor is neither static nor dynamic")
    require(len(sizes) <= MAX_PROGRAM_RANK, f"a tensor has rank {len(sizes)}")
    require(min(sizes, default=0) >= 0, f"a tensor has the sizes {list(sizes)}")
    require(sorted(dim_order) == list(range(len(sizes))), "a tensor's dim order is not an order of its axes")
    dtype, element_size = schema.DTYPES[record["scalar_type"]]
    byte_size = math.prod(sizes) * element_size
    extra, allocation = record["extra_tensor_info"], record["allocation_info"]
    data = external_key = shared_offset = None
    name = (extra and extra["fully_qualified_name"]) or ""
    if allocation is not None:
        # The memory plan repeats what the sizes say, which exposes a damaged size before anything is allocated.
        arena_size = _at(plan["non_const_buffer_sizes"], allocation["memory_id"], "memory arena")
        require(byte_size <= arena_size, f"a tensor of {list(sizes)} does not fit the file's own memory plan")
        if allocation["memory_id"] == schema.SHARED_ARENA:
            shared_offset = allocation["memory_offset_low"]
    elif extra is not None and extra["location"] == schema.EXTERNAL_TENSOR:
        external_key, name = name, ""
    elif record["data_buffer_idx"]:
        data = _constant_data(record["data_buffer_idx"], byte_size, program, segments)
    return Tensor(dtype, sizes, dim_order, Dynamism(record["shape_dynamism"]), data, external_key, shared_offset, name)


def _constant_data(index: int, byte_size: int, program: Record, segments: Sequence[memoryview]) -> memoryview:
    table = program["constant_segment"]
    if table is not None and table["offsets"]:
        segment = _at(segments, table["segment_index"], "segment")
        return _part(segment, _at(table["offsets"], index, "constant"), byte_size, "a constant")
    storage = _at(program["constant_buffer"], index, "constant")["storage"] or memoryview(b"")
    return _part(storage, 0, byte_size, "a constant")
