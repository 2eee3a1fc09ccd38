"""The parts of ExecuTorch's program.fbs and flat_tensor.fbs that we read. Later fields of a table are left off."""

from xnnlower.serialization.flatbuffer import (
    BOOL,
    BYTE,
    DOUBLE,
    INT,
    LONG,
    UBYTE,
    UINT,
    ULONG,
    Bytes,
    String,
    Table,
    Union,
    Vector,
)

PROGRAM_IDENTIFIER = b"ET12"
DATA_IDENTIFIER = b"FT01"

# Scalar type -> its name in torch, and its size in bytes.
DTYPES = {
    0: ("uint8", 1),
    1: ("int8", 1),
    2: ("int16", 2),
    3: ("int32", 4),
    4: ("int64", 8),
    5: ("float16", 2),
    6: ("float32", 4),
    7: ("float64", 8),
    8: ("complex32", 4),
    9: ("complex64", 8),
    10: ("complex128", 16),
    11: ("bool", 1),
    12: ("qint8", 1),
    13: ("quint8", 1),
    14: ("qint32", 4),
    15: ("bfloat16", 2),
    16: ("quint4x2", 1),
    17: ("quint2x4", 1),
    22: ("bits16", 2),
    23: ("float8_e5m2", 1),
    24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1),
    26: ("float8_e4m3fnuz", 1),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
}

EXTERNAL_TENSOR = 1
INLINE_BLOB = 0
SHARED_ARENA = 2  # Where ExecuTorch plans the buffers that methods may share.

_TENSOR = Table(
    "Tensor",
    {
        "scalar_type": BYTE,
        "storage_offset": None,
        "sizes": Vector(INT),
        "dim_order": Vector(UBYTE),
        "requires_grad": None,
        "data_buffer_idx": UINT,
        "allocation_info": Table("AllocationDetails", {"memory_id": UINT, "memory_offset_low": UINT}),
        "layout": None,
        "shape_dynamism": BYTE,
        "extra_tensor_info": Table(
            "ExtraTensorInfo", {"mutable_data_segments_idx": None, "fully_qualified_name": String(), "location": BYTE}
        ),
    },
)

NULL_VALUE, INT_VALUE, BOOL_VALUE, DOUBLE_VALUE, TENSOR_VALUE, STRING_VALUE = range(1, 7)
TENSOR_LIST, OPTIONAL_TENSOR_LIST = 10, 11
_VALUE = Union(
    "KernelTypes",
    {
        NULL_VALUE: Table("Null", {}),
        INT_VALUE: Table("Int", {"int_val": LONG}),
        BOOL_VALUE: Table("Bool", {"bool_val": BOOL}),
        DOUBLE_VALUE: Table("Double", {"double_val": DOUBLE}),
        TENSOR_VALUE: _TENSOR,
        STRING_VALUE: Table("String", {"string_val": String()}),
        TENSOR_LIST: Table("TensorList", {"items": Vector(INT)}),
        OPTIONAL_TENSOR_LIST: Table("OptionalTensorList", {"items": Vector(INT)}),
    },
)

KERNEL_CALL, DELEGATE_CALL, MOVE_CALL, JUMP_FALSE_CALL, FREE_CALL = range(1, 6)
_INSTRUCTION = Union(
    "InstructionArguments",
    {
        KERNEL_CALL: Table("KernelCall", {"op_index": INT, "args": Vector(INT)}),
        DELEGATE_CALL: Table("DelegateCall", {"delegate_index": INT, "args": Vector(INT)}),
        MOVE_CALL: Table("MoveCall", {"move_from": INT}),
        JUMP_FALSE_CALL: Table("JumpFalseCall", {"cond_value_index": INT}),
    },
)

_CHAIN = Table(
    "Chain",
    {"inputs": None, "outputs": None, "instructions": Vector(Table("Instruction", {"instr_args": _INSTRUCTION}))},
)
_DELEGATE = Table(
    "BackendDelegate",
    {
        "id": String(),
        "processed": Table("BackendDelegateDataReference", {"location": BYTE, "index": UINT}),
        "compile_specs": Vector(Table("CompileSpec", {"key": String(), "value": Bytes()})),
    },
)
_METHOD = Table(
    "ExecutionPlan",
    {
        "name": String(),
        "container_meta_type": None,
        "values": Vector(Table("EValue", {"val": _VALUE})),
        "inputs": Vector(INT),
        "outputs": Vector(INT),
        "chains": Vector(_CHAIN),
        "operators": Vector(Table("Operator", {"name": String(), "overload": String()})),
        "delegates": Vector(_DELEGATE),
        "non_const_buffer_sizes": Vector(LONG),
    },
)

_SEGMENTS = Vector(Table("DataSegment", {"offset": ULONG, "size": ULONG}))
_NAMED_DATA = Vector(Table("NamedData", {"key": String(), "segment_index": UINT}))

PROGRAM = Table(
    "Program",
    {
        "version": None,
        "execution_plan": Vector(_METHOD),
        "constant_buffer": Vector(Table("Buffer", {"storage": Bytes()})),
        "backend_delegate_data": Vector(Table("BackendDelegateInlineData", {"data": Bytes()})),
        "segments": _SEGMENTS,
        "constant_segment": Table("SubsegmentOffsets", {"segment_index": UINT, "offsets": Vector(ULONG)}),
        "mutable_data_segments": None,
        "named_data": _NAMED_DATA,
    },
)

DATA = Table("FlatTensor", {"version": None, "segments": _SEGMENTS, "named_data": _NAMED_DATA})
