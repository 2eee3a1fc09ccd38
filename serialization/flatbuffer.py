"""Writes and reads FlatBuffers from a description of their tables.

A table is a dict by field name, a vector is a tuple, and a union is a `(tag, table)` pair. The flatbuffers
library builds the bytes. It has no verifier in Python, so the reader here checks every offset itself.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flatbuffers
from flatbuffers import number_types

from xnnlower.serialization.errors import FormatError

Record = dict[str, Any]


@dataclass(frozen=True)
class Scalar:
    name: str  # As a schema spells it.
    flags: Any  # The library's description of the type.


BOOL = Scalar("bool", number_types.BoolFlags)
BYTE = Scalar("byte", number_types.Int8Flags)
UBYTE = Scalar("ubyte", number_types.Uint8Flags)
SHORT = Scalar("short", number_types.Int16Flags)
INT = Scalar("int", number_types.Int32Flags)
UINT = Scalar("uint", number_types.Uint32Flags)
LONG = Scalar("long", number_types.Int64Flags)
ULONG = Scalar("uint64", number_types.Uint64Flags)
FLOAT = Scalar("float", number_types.Float32Flags)
DOUBLE = Scalar("double", number_types.Float64Flags)


class String:
    """UTF-8 text. An absent one reads as None."""


class Bytes:
    """A `[ubyte]` vector, read as a view with no copy."""


@dataclass(frozen=True)
class Vector:
    element: Scalar | Table


@dataclass(frozen=True)
class Union:
    name: str
    members: Mapping[int, Table]  # By tag. Any other member reads as `(tag, None)`.


@dataclass(frozen=True)
class Table:
    name: str
    fields: Mapping[str, Kind | None]  # In the schema's order. None holds the place of a field that we skip.

    @cached_property
    def slots(self) -> tuple[tuple[str, Kind, int], ...]:
        """Each field with its index in the vtable. A union's tag sits one index before the union."""
        slots = []
        index = 0
        for name, kind in self.fields.items():
            if isinstance(kind, Union):
                index += 1
            if kind is not None:
                slots.append((name, kind, index))
            index += 1
        return tuple(slots)


Kind = Scalar | String | Bytes | Vector | Union | Table


def encode(root: Table, record: Record, identifier: bytes) -> bytes:
    """Serialize `record`. A field that is missing or None is left out."""
    builder = flatbuffers.Builder(1024)
    builder.Finish(_write_table(builder, root, record), identifier)
    return bytes(builder.Output())


def decode(root: Table, data: memoryview) -> Record:
    """Read a whole buffer, in time and memory proportional to its size."""
    reader = _Reader(data)
    try:
        return reader.table(root, reader.follow(0))
    except (struct.error, UnicodeDecodeError) as error:
        raise FormatError(f"the {root.name} flatbuffer is damaged or cut short ({error})") from None


def _write_table(builder: flatbuffers.Builder, table: Table, record: Record) -> int:
    present = [(kind, index, record[name]) for name, kind, index in table.slots if record.get(name) is not None]
    # Whatever a table points to must be finished before the table starts.
    children = {
        index: _write_child(builder, kind, value) for kind, index, value in present if not isinstance(kind, Scalar)
    }
    builder.StartObject(table.slots[-1][2] + 1)
    for kind, index, value in present:
        if isinstance(kind, Scalar):
            # Floats are always written: -0.0 equals the default, and would lose its sign.
            builder.PrependSlot(kind.flags, index, value, None if kind is FLOAT else 0)
            continue
        builder.PrependUOffsetTRelativeSlot(index, children[index], 0)
        if isinstance(kind, Union):
            builder.PrependUint8Slot(index - 1, value[0], 0)
    return builder.EndObject()


def _write_child(builder: flatbuffers.Builder, kind: Kind, value: Any) -> int:
    match kind:
        case Table():
            return _write_table(builder, kind, value)
        case Union(members=members):
            tag, record = value
            return _write_table(builder, members[tag], record)
        case Vector(element=Table() as table):
            offsets = [_write_table(builder, table, record) for record in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        case Vector(element=Scalar(flags=flags)):
            builder.StartVector(flags.bytewidth, len(value), flags.bytewidth)
            for number in reversed(value):
                builder.Place(number, flags)
            return builder.EndVector()
        case _:
            return builder.CreateString(value)


_UOFFSET = struct.Struct("<I")
_SOFFSET = struct.Struct("<i")
_VOFFSET = struct.Struct("<H")


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        # Offsets may all point at one large object. Charging for each visit keeps a small file from expanding.
        self._budget = 4 * len(data)

    def follow(self, position: int) -> int:
        return position + _UOFFSET.unpack_from(self._data, position)[0]

    def table(self, table: Table, position: int) -> Record:
        self._charge(8)
        offsets = self._field_offsets(table, position)
        record: Record = {}
        for name, kind, index in table.slots:
            offset = offsets[index]
            if isinstance(kind, Scalar):
                record[name] = kind.flags.packer_type.unpack_from(self._data, position + offset)[0] if offset else 0
            elif isinstance(kind, Union):
                record[name] = self._union(kind, position, offsets[index - 1], offset)
            elif offset:
                record[name] = self._child(kind, self.follow(position + offset))
            else:
                record[name] = () if isinstance(kind, Vector) else None
        return record

    def _field_offsets(self, table: Table, position: int) -> tuple[int, ...]:
        vtable = position - _SOFFSET.unpack_from(self._data, position)[0]
        if vtable < 0:
            raise FormatError(f"a {table.name} table points before the start of its flatbuffer")
        wanted = table.slots[-1][2] + 1 if table.slots else 0
        stored = max(_VOFFSET.unpack_from(self._data, vtable)[0] // 2 - 2, 0)
        count = min(wanted, stored)
        return struct.unpack_from(f"<{count}H", self._data, vtable + 4) + (0,) * (wanted - count)

    def _union(self, union: Union, position: int, tag_offset: int, offset: int) -> tuple[int, Record | None]:
        tag = UBYTE.flags.packer_type.unpack_from(self._data, position + tag_offset)[0] if tag_offset else 0
        if tag not in union.members:
            return tag, None
        if not offset:
            raise FormatError(f"a {union.name} has a type but no content")
        return tag, self.table(union.members[tag], self.follow(position + offset))

    def _child(self, kind: Kind, position: int) -> Any:
        match kind:
            case Table():
                return self.table(kind, position)
            case Vector(element=Table() as table):
                size = len(self._elements(position, 4))
                return tuple(self.table(table, self.follow(at)) for at in range(position + 4, position + 4 + size, 4))
            case Vector(element=Scalar(flags=flags)):
                elements = self._elements(position, flags.bytewidth)
                self._charge(len(elements))
                return tuple(number for (number,) in flags.packer_type.iter_unpack(elements))
            case String():
                text = self._elements(position, 1)
                self._charge(len(text))
                return str(text, "utf-8")
            case _:
                return self._elements(position, 1)

    def _elements(self, position: int, width: int) -> memoryview:
        start = position + 4
        end = start + _UOFFSET.unpack_from(self._data, position)[0] * width
        if end > len(self._data):
            raise FormatError("a vector runs past the end of its flatbuffer, which is damaged or cut short")
        return self._data[start:end]

    def _charge(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise FormatError("the flatbuffer refers to more data than it holds")
