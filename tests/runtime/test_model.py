import importlib.machinery
import importlib.util
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower

from tests.runtime import programs
from xnnlower import XnnpackPartitioner
from xnnlower.runtime import InputError, LibraryError, NotDelegatedError, load
from xnnlower.runtime.library import build_id, xnnpack
from xnnlower.serialization.errors import FormatError

each_partitioner = pytest.mark.parametrize("by", programs.PARTITIONERS)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@each_partitioner
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_results_match_eager(name, by):
    exported = programs.PROGRAMS[name](by)
    with load(exported.pte, data=exported.data) as model:
        exported.assert_matches(model(*exported.inputs))


def test_several_delegates_in_one_method():
    exported = programs.one_delegate_for_each_op()
    with load(exported.pte, threads=2) as model:
        assert len(model.steps) == 3
        exported.assert_matches(model(*exported.inputs))


def test_files_are_not_needed_after_loading(tmp_path):
    exported = programs.external_constants()
    pte, ptd = tmp_path / "model.pte", tmp_path / "weights.ptd"
    pte.write_bytes(exported.pte)
    ptd.write_bytes(exported.data[0])
    with load(pte, data=ptd) as model, load(str(pte), data=[str(ptd)]) as other:
        pte.write_bytes(b"")
        ptd.write_bytes(b"")
        exported.assert_matches(model(*exported.inputs))
        exported.assert_matches(other(*exported.inputs))


def test_a_model_holds_no_view_of_its_bytes():
    exported = programs.odd_boundary()
    source = bytearray(exported.pte)
    with load(source) as model:
        source.clear()  # This raises BufferError while any view exists.
        exported.assert_matches(model(*exported.inputs))


@each_partitioner
def test_dynamic_shapes(by):
    exported = programs.dynamic_image(by)
    with load(exported.pte) as model:
        for batch, height in [(1, 1), (4, 24), (3, 5)]:
            inputs = [torch.randn(batch, 3, height, 6).numpy()]
            exported.assert_matches(model(*inputs), inputs)


def test_a_channels_last_model_takes_a_plain_array():
    exported = programs.channels_last()
    with load(exported.pte) as model:
        exported.assert_matches(model(np.ascontiguousarray(exported.inputs[0])))


def test_results_share_no_memory():
    exported = programs.odd_boundary()
    with load(exported.pte) as model:
        everything = [*exported.inputs, *model(*exported.inputs), *model(*exported.inputs)]
    arrays = [item for item in everything if isinstance(item, np.ndarray)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_methods_are_chosen_by_name():
    x = torch.randn(3)
    functions = {"squash": lambda _, x: torch.sigmoid(x), "rectify": lambda _, x: F.relu(x)}
    methods = {name: torch.export.export(programs.Function(f), (x,)) for name, f in functions.items()}
    lowered = to_edge_transform_and_lower(methods, partitioner=[XnnpackPartitioner()], constant_methods={"version": 3})
    pte = lowered.to_executorch().buffer
    np.testing.assert_array_equal(load(pte, method="rectify")(x.numpy())[0], x.relu())
    assert load(pte, method="version")() == [3]
    with pytest.raises(FormatError, match="no method 'forward'; it has 'rectify', 'squash', 'version'"):
        load(pte)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("classifier", [], "takes 1 inputs, and got 0"),
        ("classifier", [np.zeros((2, 3, 8, 8))], "input 0 must be an array of float32, not float64"),
        ("classifier", [[zeros(2, 3, 8, 8)]], "input 0 must be an array of float32, not a Python list"),
        ("classifier", [zeros(1, 3, 8, 8)], "input 0 must have the shape [2, 3, 8, 8], not [1, 3, 8, 8]"),
        ("dynamic_image", [zeros(3, 8, 6)], "input 0 must have rank 4"),
        ("dynamic_image", [zeros(5, 3, 8, 6)], "input 0 may be at most [4, 3, 24, 6]"),
        ("dynamic_image", [zeros(2, 2, 8, 6)], "needs 3 input channels"),
        ("odd_boundary", [zeros(2, 3), np.arange(3), 8, True, zeros()], "input 2 was fixed to 7 at export"),
    ],
)
def test_a_wrong_input_is_named(name, inputs, message):
    with load(programs.PROGRAMS[name]().pte) as model, pytest.raises(InputError, match=re.escape(message)):
        model(*inputs)


def test_operators_outside_the_delegate_are_named():
    with pytest.raises(NotDelegatedError, match=re.escape("aten::erf.out (2 calls)")):
        load(programs.partly_delegated().pte)


def test_another_backend_is_named():
    with pytest.raises(NotDelegatedError, match="a delegate of AnotherBackend"):
        load(programs.classifier().pte.replace(b"XnnpackBackend", b"AnotherBackend"))


def test_a_missing_data_file_is_named():
    with pytest.raises(FormatError, match=r"'scale' are missing.*\.ptd"):
        load(programs.external_constants().pte)


def test_a_closed_model_says_so():
    exported = programs.classifier()
    with load(exported.pte, threads=2) as model:
        model.close()
    with pytest.raises(ValueError, match="closed"):
        model(*exported.inputs)


def test_the_thread_count_is_checked():
    with pytest.raises(ValueError, match="threads must be from 1"):
        load(programs.classifier().pte, threads=0)


def test_a_wheel_without_xnnpack_is_named(monkeypatch, tmp_path):
    package = importlib.machinery.ModuleSpec("executorch", None, is_package=True)
    package.submodule_search_locations.append(str(tmp_path))
    pte = programs.classifier().pte
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: package)
    xnnpack.cache_clear()
    with pytest.raises(LibraryError, match="wheel has no XNNPACK library"):
        load(pte)


def test_it_runs_without_torch_or_executorch(tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(programs.classifier().pte)
    script = """
import sys, numpy, xnnlower.runtime, xnnlower.runtime.library
(result,) = xnnlower.runtime.load(sys.argv[1])(numpy.zeros((2, 3, 8, 8), "float32"))
print(result.shape, {"torch", "executorch", "ml_dtypes"} & sys.modules.keys(), xnnlower.runtime.library.build_id())
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == f"(2, 5) set() {build_id()}\n"
