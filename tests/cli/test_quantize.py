import numpy as np
import pytest
import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from torch.export import Dim

from tests.cli import models
from tests.lowering import Model, summarize
from xnnlower import tools
from xnnlower.pipeline.building import to_edge
from xnnlower.pipeline.options import Options
from xnnlower.pipeline.preparing import prepare
from xnnlower.quantization.measuring.samples import calibration_samples
from xnnlower.support.report import no_progress

pytestmark = pytest.mark.usefixtures("one_process")

WEIGHT_TYPES = {"static": {"qcint8"}, "dynamic": {"qcint8"}, "int4": {"qbint4"}}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Saved with keyword inputs, a padded mask and a dynamic length."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    inputs = {"input_ids": torch.randint(50, (1, 6)), "attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}
    length = Dim("length", min=2, max=12)
    shapes = {name: {1: length} for name in inputs}
    path = tmp_path_factory.mktemp("bert") / "bert.pt2"
    torch.export.save(torch.export.export(module, (), inputs, dynamic_shapes=shapes), path)
    return path


@pytest.fixture(scope="module")
def gpt2():
    """Its layers call addmm, and its attention adds a mask that holds the lowest float."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 64, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, use_cache=False, attn_implementation="eager")
    return torch.export.export(transformers.GPT2Model(config).eval(), (torch.randint(50, (1, 6)),))


@pytest.mark.parametrize(("model", "scheme"), [*(("bert", scheme) for scheme in WEIGHT_TYPES), ("gpt2", "static")])
def test_hugging_face_models_quantize(request, tmp_path, model, scheme):
    report = tools.lower(request.getfixturevalue(model), tmp_path / "out.pte", quantize=scheme)
    assert len(report.verification.checks) == (4 if model == "bert" else 1)
    assert 0 < report.verification.quantization_error < (0.3 if scheme == "int4" else 0.1)
    weights = tools.inspect(tmp_path / "out.pte").weights
    matrices = [weight for weight in weights if weight.used_by == "FullyConnected" and len(weight.shape) == 2]
    layers = [weight for weight in matrices if min(weight.shape) >= 64]
    assert len(layers) >= 4 and {weight.datatype for weight in layers} == WEIGHT_TYPES[scheme]
    assert all(weight.module for weight in layers)


@pytest.mark.parametrize(("embeddings", "bits", "least_sqnr"), [("int8", 8.5, 40), ("int4", 5, 19)])
def test_lookup_table_is_stored_and_read_in_few_bits(tmp_path, embeddings, bits, least_sqnr):
    table, tokens = torch.nn.Embedding(4000, 64), torch.randint(4000, (2, 16))
    report = tools.lower(
        (torch.nn.Sequential(table, torch.nn.ELU()).eval(), tokens), tmp_path / "out.pte", embeddings=embeddings
    )
    assert report.bytes == pytest.approx(table.weight.numel() * bits / 8, rel=0.03)
    assert least_sqnr < report.accuracy.outputs[0].sqnr < least_sqnr + 8 and report.accuracy.outputs[0].top1 is None
    (lookup,) = tools.inspect(tmp_path / "out.pte").methods[0].operators_outside
    assert lookup.startswith("quantized_decomposed::embedding_")


@pytest.mark.parametrize("refine", [(), "smooth"])
def test_tied_table_is_stored_once(tmp_path, refine):
    table, norm, head = torch.nn.Embedding(4000, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 4000, bias=False)
    head.weight, norm.weight.data = table.weight, torch.linspace(0.2, 3, 64)
    model = torch.nn.Sequential(table, norm, head).eval(), torch.randint(4000, (2, 16))
    report = tools.lower(model, tmp_path / "out.pte", quantize="dynamic", embeddings="int8", refine=refine)
    assert report.bytes < 1.3 * table.weight.numel() and report.accuracy.outputs[0].sqnr > 30


def test_what_stays_in_float_is_named_with_its_reason(xnnlower):
    def forward(self, x, tokens):
        rows = self.fine(self.wide(x)).flatten(2) + self.table(tokens)
        return self.dead(torch.nn.functional.linear(rows, rows[0])).relu()

    layers = {
        "wide": torch.nn.Conv2d(8, 8, 7, groups=8),
        "fine": torch.nn.Conv2d(8, 8, 1),
        "dead": torch.nn.Linear(8, 4),
    }
    layers["dead"].weight.data *= 1e4
    layers["dead"].bias.data -= 1e6
    model = Model(forward, table=torch.nn.Embedding(500, 16), **layers)
    torch.export.save(torch.export.export(model, (torch.randn(1, 8, 10, 10), torch.randint(500, (8,)))), "model.pt2")
    outcome = xnnlower("lower", "model.pt2", "-o", "out.pte", "--quantize", "static", "--no-check")
    rows = [line.split(None, 2) for line in outcome.stdout.partition("stay in float\n")[2].splitlines()[2:]]
    assert {name: reason.strip() for name, _, reason in rows} == {
        "wide": "XNNPACK's depthwise kernels end at 25 taps",
        "linear": "its weight or bias is computed as the model runs",
        "dead": "its scales or its bias are outside what XNNPACK's integer kernels take",
    }
    assert "The lookup tables stay float32, and take 32.0 kB" in outcome.stderr


@pytest.mark.parametrize("scheme", WEIGHT_TYPES)
def test_stock_partitioner_takes_the_fixed_schemes(scheme):
    """`bench` gives it our quantized program."""
    model = (
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)).eval(),
        torch.randn(4, 64),
    )
    prepared = prepare(model, None, Options.of({"quantize": scheme}), no_progress)
    lowered = summarize(to_edge(prepared.programs, StockPartitioner()))
    assert lowered.outside == [] and {x.lower() for x in lowered.datatypes("FullyConnected", 1)} == WEIGHT_TYPES[scheme]


def test_calibration_data_sets_the_ranges(xnnlower):
    model = "linear.pt2"
    torch.export.save(torch.export.export(torch.nn.Linear(4, 4), (torch.randn(2, 4),)), model)
    loud = 20 * np.random.default_rng(0).standard_normal((6, 4))
    np.save("loud.npy", loud)
    np.save("one.npy", loud[:2])
    command = "lower", model, "-o", "out.pte", "--quantize", "static", "--json"
    assert "Calibrated on one set of inputs" in xnnlower(*command).stderr
    clipped = xnnlower("verify", model, "out.pte", "--inputs", "one.npy", "--json")
    assert "Calibrated on 3 different sample" in xnnlower(*command, "--calibration", "loud.npy").stderr
    calibrated = xnnlower("verify", model, "out.pte", "--inputs", "one.npy", "--json")
    assert (clipped.status, calibrated.status) == (1, 0)
    assert "The file is quantized and the model is not" in calibrated.stderr


@pytest.mark.parametrize(
    ("shapes", "count"), [([(2, 3, 8, 8)], 1), ([(4, 2, 3, 8, 8)], 4), ([(5, 3, 8, 8)], 3), ([(2, 3, 8, 8)] * 3, 3)]
)
def test_calibration_files_hold_samples_stacked_joined_or_apart(tmp_path, shapes, count):
    np.savez(tmp_path / "data.npz", *map(np.ones, shapes))
    samples = calibration_samples(torch.export.export(*models.cnn()), tmp_path / "data.npz", [])
    assert [sample[0].shape for sample in samples] == [(2, 3, 8, 8)] * count


def test_model_with_nothing_to_quantize_is_an_error(xnnlower):
    assert (
        "no float32 linear layer" in xnnlower("explain", "tests.cli.models:error_function", "--quantize", "int4").error
    )
