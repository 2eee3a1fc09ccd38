"""Holds our descriptions of the formats against the .fbs files in the installed executorch wheel."""

import importlib.util
import re
from pathlib import Path

import pytest

from xnnlower.serialization import blob_schema, pte_schema
from xnnlower.serialization.flatbuffer import Bytes, Scalar, String, Table, Union, Vector
from xnnlower.serialization.graph import Datatype, Op
from xnnlower.serialization.program import Dynamism

ALIASES = {"uint32": "uint", "int32": "int", "int64": "long", "uint8": "ubyte"}
ADDED_IN_1_6 = {Op.ApproxGelu}


class Schema:
    def __init__(self, name):
        folders = importlib.util.find_spec("executorch").submodule_search_locations
        path = next(Path(folder, name) for folder in folders if Path(folder, name).exists())
        text = path.read_text()
        for included in re.findall(r'include "(.*)";', text):
            text += path.with_name(included).read_text()
        text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)
        self.identifier = re.search(r'file_identifier "(.*)"', text)[1].encode()
        self.root = re.search(r"root_type (\w+)", text)[1]
        self.tables = {
            name: re.findall(r"(\w+)\s*:\s*([\w.\[\]]+)\s*(?:=\s*(\w+))?[^;]*;", body)
            for name, body in re.findall(r"table (\w+)\s*{(.*?)}", text, re.S)
        }
        self.unions = {
            name: dict(enumerate(re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body), 1))
            for name, body in re.findall(r"union (\w+)\s*{(.*?)}", text, re.S)
        }
        enums = re.findall(r"enum (\w+)\s*:\s*(\w+)\s*{(.*?)}", text, re.S)
        self.enum_types = {name: kind for name, kind, _ in enums}
        self.enums = {name: {k: int(v) for k, v in re.findall(r"(\w+)\s*=\s*(\d+)", body)} for name, _, body in enums}

    def assert_describes(self, kind, declared, whole):
        """With `whole` a table must have all the schema's fields, and otherwise the first of them."""
        match kind:
            case Scalar():
                assert kind.name == self.enum_types.get(declared, ALIASES.get(declared, declared))
            case String() | Bytes():
                assert declared == ("string" if isinstance(kind, String) else "[ubyte]")
            case Vector():
                assert declared.startswith("[")
                self.assert_describes(kind.element, declared[1:-1], whole)
            case Union():
                members = self.unions[declared]
                assert kind.members.keys() - members.keys() <= ADDED_IN_1_6
                for tag in kind.members.keys() & members.keys():
                    alias, table = members[tag]
                    self.assert_describes(kind.members[tag], table or alias, whole)
            case Table():
                fields = self.tables[declared][: None if whole else len(kind.fields)]
                assert (kind.name, list(kind.fields)) == (declared, [name for name, _, _ in fields])
                for name, field_type, default in fields:
                    if kind.fields[name] is None:
                        assert field_type not in self.unions  # It would take two places.
                    else:
                        assert default in ("", "0")
                        self.assert_describes(kind.fields[name], field_type, whole)


BLOB = Schema("backends/xnnpack/serialization/schema.fbs")
PROGRAM = Schema("exir/_serialize/program.fbs")
DATA = Schema("extension/flat_tensor/serialize/flat_tensor.fbs")


@pytest.mark.parametrize(
    ("schema", "root", "identifier"),
    [
        (BLOB, blob_schema.GRAPH, blob_schema.IDENTIFIER),
        (PROGRAM, pte_schema.PROGRAM, pte_schema.PROGRAM_IDENTIFIER),
        (DATA, pte_schema.DATA, pte_schema.DATA_IDENTIFIER),
    ],
    ids=["blob", "pte", "ptd"],
)
def test_tables(schema, root, identifier):
    assert identifier == schema.identifier
    schema.assert_describes(root, schema.root, whole=schema is BLOB)


def test_node_kinds():
    theirs = {(alias, tag) for tag, (alias, _) in BLOB.unions["XNodeUnion"].items()}
    ours = {(f"XNN{op.name}", op.value) for op in Op}
    assert {alias for alias, _ in theirs - ours} == {"XNNScaledDotProductAttention"}  # No runtime since 0.6 loads it.
    assert {tag for _, tag in ours - theirs} <= ADDED_IN_1_6
    assert blob_schema.NODE_LAYOUTS.keys() == set(Op)


def test_enums():
    assert {f"xnn_datatype_{d.name.lower()}": d.value for d in Datatype}.items() <= BLOB.enums["XNNDatatype"].items()
    assert list(PROGRAM.enums["TensorShapeDynamism"].values()) == list(Dynamism)
    assert PROGRAM.enums["TensorDataLocation"]["EXTERNAL"] == pte_schema.EXTERNAL_TENSOR
    assert PROGRAM.enums["DataLocation"]["INLINE"] == pte_schema.INLINE_BLOB
    assert set(PROGRAM.enums["ScalarType"].values()) <= pte_schema.DTYPES.keys()
    instructions = {alias: tag for tag, (alias, _) in PROGRAM.unions["InstructionArguments"].items()}
    ours = pte_schema.MOVE_CALL, pte_schema.JUMP_FALSE_CALL, pte_schema.FREE_CALL
    assert (instructions["MoveCall"], instructions["JumpFalseCall"], instructions["FreeCall"]) == ours
