import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from scipy import special
from torch import nn

from tests.cli import models
from xnnlower import XnnpackPartitioner, tools

LEFT, RIGHT = np.random.default_rng(0).standard_normal((2, 5, 4), np.float32)


@pytest.fixture(scope="module")
def expected():
    return models.difference().module()(torch.tensor(LEFT), 3, right=torch.tensor(RIGHT)).detach()


@pytest.mark.parametrize(
    ("positional", "named", "note"),
    [
        ((LEFT, RIGHT), {}, ""),
        ((), {"right": RIGHT, "left": LEFT}, ""),
        ((RIGHT,), {"left": LEFT}, ""),
        ((), {"a": LEFT, "b": RIGHT}, "in the order they were saved (a, b)"),
        ((np.asfortranarray(LEFT), RIGHT), {}, ""),
        ((LEFT.astype(np.float64), RIGHT), {}, "Converted input left from float64 to float32"),
        ((LEFT, RIGHT.astype(">f4")), {}, "Converted input right"),
    ],
)
def test_takes_what_numpy_users_save(xnnlower, files, expected, positional, named, note):
    np.savez_compressed("mes entrées.npz", *positional, **named)
    outcome = xnnlower("run", files / "difference.pte", "mes entrées.npz")
    np.testing.assert_allclose(np.load("outputs.npz")["output_0"], expected, atol=1e-5)
    assert note in outcome.stderr and bool(outcome.stderr) == bool(note)


def test_takes_one_file_for_each_input_with_options_between(xnnlower, files, expected):
    np.save("left.npy", LEFT)
    np.save("right.npy", RIGHT)
    outcome = xnnlower("run", files / "difference.pte", "-o", "result.npy", "left.npy", "right.npy", "--json")
    np.testing.assert_allclose(np.load("result.npy"), expected, atol=1e-5)
    assert outcome.json["runtime"] == "xnnlower"
    assert outcome.json["outputs"] == [{"name": "output_0", "dtype": "float32", "shape": [5, 3]}]


def test_partly_delegated_file_runs_on_the_stock_runtime(xnnlower, files):
    x = np.asfortranarray(LEFT[:2])
    np.save("x.npy", x)
    outcome = xnnlower("run", files / "error_function.pte", "x.npy", "--json")
    assert outcome.json["runtime"] == "executorch"
    np.testing.assert_allclose(np.load("outputs.npz")["output_0"], special.erf(np.sin(x)).clip(0), atol=1e-5)
    assert len(outcome.stderr.splitlines()) == 1


def test_weights_saved_apart(tmp_path, one_process):
    module, x = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)).eval(), torch.tensor([1, 4])
    edge = to_edge_transform_and_lower(torch.export.export(module, (x,)), partitioner=[XnnpackPartitioner()])
    program = edge.to_executorch(ExecutorchBackendConfig(external_constants=True))
    (tmp_path / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    (data,) = tmp_path.glob("*.ptd")
    result = tools.run(tmp_path / "model.pte", x.int(), data=data).arrays["output_0"]
    np.testing.assert_allclose(result, module(x).detach(), atol=1e-5)
