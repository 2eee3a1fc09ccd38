import io
import zipfile
from importlib import metadata

import numpy as np
import pytest
import torch

from tests.runtime import programs
from xnnlower.runtime import load
from xnnlower.serialization.blob import read_blob, write_blob
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Named
from xnnlower.serialization.program import Dynamism, Tensor
from xnnlower.serialization.pte import read_ptd, read_pte
from xnnlower.serialization.verify import verify


def forward(exported):
    return read_pte(exported.pte).methods["forward"]


def first_input(exported):
    method = forward(exported)
    return method.values[method.inputs[0]]


def test_inputs_have_dtype_sizes_order_and_dynamism():
    assert first_input(programs.half_precision()) == Tensor("float16", (3, 8), (0, 1), Dynamism.STATIC)
    assert first_input(programs.dynamic_image()) == Tensor("float32", (4, 3, 24, 6), (0, 1, 2, 3), Dynamism.BOUNDED)
    assert first_input(programs.channels_last()).dim_order == (0, 2, 3, 1)


def test_inputs_that_are_not_tensors():
    method = forward(programs.odd_boundary())
    assert [repr(method.values[index]) for index in method.inputs[2:4]] == ["7", "True"]


@pytest.mark.parametrize("by", programs.PARTITIONERS)
def test_a_weight_that_is_a_view_runs(by):
    module = programs.Function(lambda m, x: torch.nn.functional.linear(x, m.weight))
    module.register_buffer("weight", torch.randn(8, 4)[:3])
    exported = programs.export(module, (torch.randn(2, 4),), by)
    graph = read_blob(forward(exported).delegate_calls[0].delegate.blob)
    constants = [(value.dims, value.constant.size) for value in graph.values.values() if value.constant]
    stores_all_rows = by == "stock" and metadata.version("executorch").startswith("1.5")
    assert constants == [((3, 4), (8 if stores_all_rows else 3) * 4 * 4)]
    with load(exported.pte) as model:
        exported.assert_matches(model(*exported.inputs))


def test_a_partly_delegated_program_lists_what_is_outside():
    method = forward(programs.partly_delegated())
    assert method.operators == ["aten::erf.out"] * 2
    assert [call.delegate.backend for call in method.delegate_calls] == ["XnnpackBackend"] * 2


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_stock_blobs_are_read_verified_and_rewritten(name):
    program = read_pte(programs.PROGRAMS[name]().pte)
    (call,) = program.methods["forward"].delegate_calls
    graph = read_blob(call.delegate.blob)
    verify(graph)
    assert read_blob(write_blob(graph)) == graph
    for value in graph.values.values():
        if isinstance(value.constant, Named):
            assert len(program.named_data[value.constant.key]) == value.constant.size


def test_constants_in_the_program():
    exported = programs.odd_boundary()
    method = forward(exported)
    assert bytes(method.values[method.outputs[3]].data) == exported.module.table.detach().numpy().tobytes()


def test_constants_in_a_data_file():
    exported = programs.external_constants()
    method = forward(exported)
    data = read_ptd(exported.data[0])[method.values[method.outputs[1]].external_key]
    np.testing.assert_array_equal(np.frombuffer(data, np.float32), exported.module.scale.detach())


def zip_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (zip_archive, r"a zip archive, such as a \.pt2"),
        (lambda: b"", "it is empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda: b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        (lambda: programs.external_constants().data[0], r"data file \(\.ptd\)"),
        (lambda: bytes(forward(programs.classifier()).delegate_calls[0].delegate.blob), "delegate blob"),
        (lambda: programs.classifier().pte.replace(b"ET12", b"ET13"), "format version"),
    ],
)
def test_other_files_are_named(tmp_path, content, kind):
    path = tmp_path / "model.pte"
    path.write_bytes(content())
    with pytest.raises(FormatError, match=rf"model\.pte is not a \.pte file: .*{kind}"):
        read_pte(path)


def test_a_program_is_not_a_data_file():
    with pytest.raises(FormatError, match=r"not a \.ptd file: it is an ExecuTorch program"):
        read_ptd(programs.classifier().pte)


def test_a_truncated_file_is_refused():
    pte = programs.classifier().pte
    for size in (*range(0, len(pte), 7), len(pte) - 1):
        with pytest.raises(FormatError):
            read_pte(pte[:size])
