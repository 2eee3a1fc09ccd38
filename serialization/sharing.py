"""Stores once the bytes that both an operator outside the delegates and a delegate read, such as a tied embedding.

ExecuTorch writes the first among the program's constants, and the second as a segment of named data. The runtime loads
a segment by its offset and size alone, so that one can point into the constants.
"""

import math
import struct

from flatbuffers import number_types
from flatbuffers.table import Table

from xnnlower.serialization import pte_schema as schema
from xnnlower.serialization.flatbuffer import decode

# After the root offset and the identifier: magic, header length, program size, where segments start, and their size.
_HEADER = struct.Struct("<8x4sIQQQ")
_UINT64 = struct.Struct("<Q")
_SMALLEST = 1024
_PAGE = 16384  # On any phone. No segment asks for more alignment.
_FIRST_FIELD = 4  # Where a vtable's entries start.


def share_constants_with_delegates(pte: bytes) -> list[bytes | memoryview]:
    """The pieces of a file that runs as `pte` does. All but the first are views of it."""
    data = memoryview(pte)
    magic, _, _, base, total = _HEADER.unpack_from(data)
    program = decode(schema.PROGRAM, data)
    if magic != b"eh00" or program["constant_segment"] is None:
        return [data]
    segments = [(entry["offset"], entry["size"]) for entry in program["segments"]]
    first, length = segments[program["constant_segment"]["segment_index"]]
    if not length:
        return [data]
    starts = [first + offset for offset in program["constant_segment"]["offsets"]]
    named = {entry["segment_index"] for entry in program["named_data"]}

    def twin(offset: int, size: int) -> int | None:
        content = data[base + offset :][:size]
        fitting = (start for start in starts if start + size <= first + length)
        return next((start for start in fitting if data[base + start :][:size] == content), None)

    # Closing a gap by a multiple of this keeps every later segment as aligned as all of them were.
    alignment = math.gcd(_PAGE, *(offset for offset, _ in segments))
    head, pieces, kept_from, removed = bytearray(data[:base]), [], 0, 0
    for index, (offset, size) in sorted(enumerate(segments), key=lambda entry: entry[1]):
        if offset < first + length or not size:
            continue
        start = twin(offset, size) if index in named and size >= _SMALLEST else None
        _UINT64.pack_into(head, _offset_field(head, index), offset - removed if start is None else start)
        if start is not None:
            starts = [other for other in starts if other != start]  # The weight cache tells keys apart by address.
            gap = size // alignment * alignment
            pieces.append(data[base + kept_from : base + offset])
            kept_from, removed = offset + gap, removed + gap
    _UINT64.pack_into(head, _HEADER.size - _UINT64.size, total - removed)
    return [bytes(head), *pieces, data[base + kept_from :]]


def _offset_field(head: bytearray, index: int) -> int:
    """Where the flatbuffer holds the offset of a segment. It leaves out an offset of 0."""
    root = Table(head, Table(head, 0).Get(number_types.UOffsetTFlags, 0))
    slot = next(slot for name, _, slot in schema.PROGRAM.slots if name == "segments")
    segment = Table(head, root.Indirect(root.Vector(root.Offset(_FIRST_FIELD + 2 * slot)) + 4 * index))
    assert segment.Offset(_FIRST_FIELD), "only the first segment starts at 0"
    return int(segment.Pos + segment.Offset(_FIRST_FIELD))
