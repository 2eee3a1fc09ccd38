"""Whole exports that take too long for every run: make test-tasks."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from tests.tasks import tiny
from xnnlower import tools
from xnnlower.hub.tasks import inputs
from xnnlower.hub.tasks.forms import Medium


@pytest.mark.parametrize("make", [tiny.sentiment, tiny.tagger, tiny.reranker, tiny.rewriter])
def test_text(xnnlower, saved, make):
    assert tools.export(saved(make), "m.pte").agreement.error < 1e-5
    report = xnnlower("predict", "m.pte", "Who?", "An owl.", "A mouse.", "--json").json
    assert report["answers"][-1] != report["answers"][-2]
    assert "A mouse." in xnnlower("predict", "m.pte", "Who?", "An owl.", "A mouse.").stdout


@pytest.mark.parametrize(("make", "said"), [(tiny.segmenter, "%  c"), (tiny.depth, "Depth from")])
def test_maps_are_drawn(xnnlower, saved, make, said):
    assert tools.export(saved(make), "m.pte").agreement.share > 0.98
    Image.fromarray(skimage.data.coffee()).resize((2100, 900)).save("wide.jpg")
    assert said in xnnlower("predict", "m.pte", "wide.jpg", "-o", "map.jpg").stdout
    assert Image.open("map.jpg").size == (2100, 900)
    assert xnnlower("predict", "m.pte", "wide.jpg", "--json").json["answers"]


@pytest.mark.parametrize(
    "options",
    [
        ["--quantize", "static"],
        ["--quantize", "auto", "--min-agreement", 1],
        ["--precision", "fp16", "--data", "m.ptd"],
    ],
    ids=lambda options: options[1],
)
def test_a_folder_of_photographs_calibrates(xnnlower, saved, options):
    Path("photos").mkdir()
    for number in range(8):
        Image.fromarray(skimage.data.astronaut()[30 * number :, : 200 + 30 * number]).save(f"photos/{number}.jpg")
    report = xnnlower(
        "export", saved(tiny.classifier), "-o", "m.pte", "--calibration", "photos", *options, "--json"
    ).json
    assert report["agreement"]["share"] == 1 and report["agreement"]["error"] < 0.05
    if accuracy := report["lowering"]["accuracy"]:
        assert all(layer["name"].startswith("model.") for layer in accuracy["layers"])
    assert len(tools.predict("m.pte", "photos", data=list(report["lowering"]["data"])).answers) == 8


@pytest.mark.parametrize("make", [tiny.tagger, tiny.rewriter])
def test_a_file_of_text_calibrates(xnnlower, saved, make):
    Path("lines.txt").write_text("".join(f"Owl {number} sees {number**3} mice.\n" for number in range(8)))
    report = tools.export(saved(make), "m.pte", quantize="auto", calibration="lines.txt", min_agreement=0.9)
    assert min(report.lowering.accuracy.metric.values()) >= 0.9
    assert {layer.precision for layer in report.lowering.accuracy.layers} != {"float32"}


@pytest.mark.parametrize("make", [tiny.transcriber, tiny.speller])
def test_recordings_calibrate(xnnlower, saved, make):
    sentence = inputs.read(*inputs.built_in(Medium.RECORDING), Medium.RECORDING, 16000, [])
    waves = [np.roll(sentence, 1000 * number)[: 8000 + 2000 * number] for number in range(8)]
    report = tools.export(saved(make), "m.pte", quantize="auto", calibration=waves, min_agreement=0.7)
    assert min(report.lowering.accuracy.metric.values()) >= 0.7
    assert len(tools.predict("m.pte", [sentence[:10], np.tile(sentence, 20)]).answers[1].text) > 100


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ["What do owls eat?", "Rain is wet.", "Owls eat mice."], "0.99"),
        ("google/flan-t5-small", ["Translate to German: The house is small."], "Das Haus"),
    ],
)
def test_pretrained(xnnlower, name, given, said):
    assert tools.export(name, "m.pte").agreement.error < 1e-4
    assert xnnlower("predict", "m.pte", *given).stdout.startswith(said)
