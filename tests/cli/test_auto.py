"""`--quantize auto`, plans, and the report on accuracy."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn
from torch.export import Dim

from tests.lowering import Model
from xnnlower import tools
from xnnlower.loading.models import with_inputs
from xnnlower.quantization.measuring.samples import data_for

pytestmark = pytest.mark.usefixtures("one_process")

MARKUP = "<img src=x>[red]"


@torch.no_grad()
def classifier():
    """Its first layer reads a faint signal beside a loud channel that it ignores, which 8 bits can't hold."""
    torch.manual_seed(0)
    layers = {"frail": nn.Linear(64, 256), "act": nn.ReLU(), MARKUP: nn.Linear(256, 256), "head": nn.Linear(256, 10)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.frail.weight[:, 0] = 0
    return model.eval(), torch.from_numpy(rows(1)[0])


def rows(count, seed=0):
    data = np.random.default_rng(seed).standard_normal((count, 32, 64), np.float32)
    data[..., 0] *= 3000
    return data


def measured(path, model, data):
    results = np.stack([tools.run(path, x).arrays["output_0"] for x in data])
    expected = model(torch.from_numpy(data)).detach().numpy()
    return 10 * np.log10(np.square(expected).sum() / np.square(results - expected).sum())


@pytest.fixture(scope="module")
def searched(process, tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("auto"), []
    np.save(folder / "data.npy", rows(24))
    options = {"calibration": folder / "data.npy", "save_plan": folder / "plan.json", "html": folder / "page.html"}
    with pytest.MonkeyPatch.context() as patch:
        for user in ("tools.lowering", "pipeline.quantizing"):
            patch.setattr(f"xnnlower.{user}.StockProcess", lambda: contextlib.nullcontext(process))
        model, asked = classifier(), {"min_sqnr": 33, "target": "armv8.2", "refine": ["ranges", "bias"]}
        report = tools.lower(model, folder / "auto.pte", quantize="auto", progress=steps.append, **asked, **options)
    return folder, report, steps


def test_search_spares_the_frail_layer_and_keeps_the_bar_on_new_data(searched):
    folder, report, steps = searched
    precisions = {layer.name: layer.precision for layer in report.accuracy.layers}
    assert precisions["frail"].startswith("float") and precisions[MARKUP] in ("static", "dynamic")
    assert report.explanation.fully_delegated and report.verification.tensors_checked
    (output,) = report.accuracy.outputs
    assert (report.accuracy.origin, report.accuracy.samples) == ("held-out", 6) and output.top1 > 0.9
    assert 33 <= measured(folder / "auto.pte", classifier()[0], rows(4, seed=1)) == pytest.approx(output.sqnr, abs=1.5)
    assert any(step.startswith("Trial 1") for step in steps)


def test_plan_repeats_the_file_and_takes_edits(searched, xnnlower, tmp_path):
    folder, _, _ = searched
    command = "lower", "tests.cli.test_auto:classifier", "-o", "again.pte", "--target", "armv8.2"
    data = "--calibration", folder / "data.npy"
    assert xnnlower(*command, *data, "--plan", folder / "plan.json", "--no-check").status == 0
    assert (tmp_path / "again.pte").read_bytes() == (folder / "auto.pte").read_bytes()
    assert "made with calibration data" in xnnlower(*command, "--plan", folder / "plan.json").error

    plan = json.loads((folder / "plan.json").read_text())
    assert plan["version"] == 1
    plan["methods"]["forward"]["frail"] = "dynamic"
    (tmp_path / "edited.json").write_text(json.dumps(plan), encoding="utf-8-sig")
    lines = xnnlower(*command, *data, "--plan", "edited.json").stdout.splitlines()
    assert lines[lines.index("The layers that lose most") + 3].split()[:3] == ["frail", "dynamic", "100%"]
    assert any(MARKUP in line for line in lines)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "has version 2, and this xnnlower reads version 1"),
        ({"methods": []}, 'needs "methods"'),
        ({"methods": {"forward": {"frail": "int3"}}}, "frail has 'int3', which is none of"),
        ({"methods": {"forward": {"fail": "static"}}}, "did you mean frail?"),
        ({"methods": {"encode": {}}}, "has no method forward"),
    ],
)
def test_bad_plan_is_named(searched, change, cause):
    folder, report, _ = searched
    with pytest.raises(tools.ToolError, match=cause):
        tools.explain(classifier(), plan=report.accuracy.plan | change, calibration=folder / "data.npy")


@pytest.mark.skipif(shutil.which("chromium") is None, reason="there is no chromium on PATH")
def test_page_lists_outputs_and_layers(searched):
    folder, report, _ = searched
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((folder / "page.html").as_uri())
        names = page.locator(".sortable td:first-child")
        assert names.all_text_contents() == [layer.name for layer in report.accuracy.layers]
        page.get_by_role("button", name="Layer").click()
        assert names.all_text_contents() == [MARKUP, "frail", "head"] and page.locator("img").count() == 0
        assert f"{report.accuracy.outputs[0].sqnr:.1f}" in page.locator("section", has_text="Outputs").text_content()


def agreement(results, expected):
    return np.mean([a[0].argmax(-1) == b[0].argmax(-1) for a, b in zip(results, expected, strict=True)])


def test_own_metric_and_smallest_file(searched, tmp_path):
    options = {"prefer": "size", "metric": agreement, "min_metric": 0.7, "check": False}
    report = tools.lower(classifier(), tmp_path / "small.pte", quantize="auto", calibration=rows(12), **options)
    assert report.bytes < 0.8 * searched[1].bytes
    assert "qcint4" in {weight.datatype for weight in tools.inspect(tmp_path / "small.pte").weights}
    model, data = classifier()[0], rows(4, seed=1)
    results = [[tools.run(tmp_path / "small.pte", x).arrays["output_0"]] for x in data]
    assert agreement(results, [[model(torch.from_numpy(x)).detach().numpy()] for x in data]) > 0.7


def test_bar_that_nothing_meets_says_what_came_closest(tmp_path):
    model, options = (nn.Linear(64, 64).eval(), torch.randn(32, 64)), {"quantize": "auto", "calibration": rows(8)}
    with pytest.raises(tools.CheckFailed, match=r"keeps 200.0 dB: .* float32, gives 1\d\d\.\d dB") as failure:
        tools.lower(model, tmp_path / "out.pte", min_sqnr=200, **options)
    assert "The closest quantized plan" in failure.value.report.notes[-1] and not list(tmp_path.iterdir())
    report = tools.lower(model, tmp_path / "out.pte", min_sqnr=100, **options)
    assert "stays float32, since only that keeps 100.0 dB. The closest" in report.notes[-1]


def test_each_method_of_a_model_with_state_is_searched(tmp_path):
    def step(self, x):
        self.total.add_(self.layer(x))
        return self.total * 2

    state = Model(step, layer=nn.Linear(64, 64), total=torch.ones(32, 64))
    methods = {"step": (state, torch.randn(32, 64)), "plain": (nn.Linear(64, 64).eval(), torch.randn(32, 64))}
    data = dict.fromkeys(methods, torch.randn(8, 32, 64))
    report = tools.lower(methods, tmp_path / "out.pte", quantize="auto", calibration=data, min_sqnr=30, prefer="size")
    assert [(output.method, 30 < output.sqnr < 60) for output in report.accuracy.outputs] == [
        ("step", True),
        ("plain", True),
    ]
    assert any(check.call for check in report.verification.checks) and state.total.eq(1).all()


def with_value(value):
    data = rows(8)
    data[2, 0, 0] = value
    return data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "at least 8 real samples"),
        (rows(5), "holds 5 different sample"),
        (np.tile(rows(3), (4, 1, 1)), "holds 3 different sample"),
        (np.tile(rows(1), (9, 1, 1)), "constant: its 9 samples are all the same"),
        (np.ones((9, 32, 64)) * np.arange(9)[:, None, None], "constant: each sample holds one value"),
        (with_value(np.nan), "holds NaN, in input input of sample 3"),
        (with_value(np.inf), "holds infinity"),
        (rows(8)[..., :60], r"in the calibration data, input input must have the shape \[32, 64\]"),
        (rows(8).astype(complex), "in the calibration data, input input must be float32, not complex128"),
    ],
)
def test_bad_data_is_told_before_the_work(data, cause):
    steps = []
    with pytest.raises(tools.ToolError, match=cause):
        tools.explain(classifier(), quantize="auto", calibration=data, progress=steps.append)
    assert steps == ["Loading the model"]


def test_a_fixed_scheme_takes_constant_data_with_a_note():
    report = tools.explain(classifier(), quantize="static", calibration=np.ones((32, 64)))
    assert any("data is constant" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--min-sqnr", "30"], "need --quantize auto"),
        (["--quantize", "auto", "--min-sqnr", "nan"], "finite number"),
        (["--quantize", "auto", "--precision", "fp16"], "leave out --precision"),
        (["--refine", "bias"], "needs --quantize"),
        (["--quantize", "static", "--plan", "plan.json"], "leave out --quantize"),
        (["--plan", "plan.json"], "can't read the plan plan.json"),
        (["--html", "page.html"], "need --quantize or --plan"),
        (["--quantize", "static", "--save-plan", "out.pte"], "two outputs"),
    ],
)
def test_bad_options_are_told_before_the_model_loads(xnnlower, options, cause):
    assert cause in xnnlower("lower", "missing.pt2", "-o", "out.pte", *options).error


def test_one_batch_is_cut_into_samples_and_none_is_on_both_sides():
    program = torch.export.export(nn.Linear(4, 4), (torch.randn(2, 4),), dynamic_shapes=({0: Dim("n", min=1, max=64)},))
    batch = np.random.default_rng(0).standard_normal((20, 4), np.float32)
    data = data_for(with_inputs(program, []), np.concatenate([batch, batch]), True, [])
    seen, unseen = ({sample[0].tobytes() for sample in side} for side in (data.calibration, data.held_out))
    assert (len(seen), len(unseen), seen & unseen) == (15, 5, set()) and batch[-1:].tobytes() in unseen
