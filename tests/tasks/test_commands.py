"""`export` and `predict` from end to end, for one model of each medium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import signal
from scipy.io import wavfile

from tests.tasks import tiny
from xnnlower import tools
from xnnlower.hub.tasks import inputs
from xnnlower.hub.tasks.forms import Form, Medium, Task
from xnnlower.judging.answers import Embedding
from xnnlower.serialization.pte import read_pte
from xnnlower.stock import runtime as stock_runtime
from xnnlower.tools import snippets


def test_a_detector(xnnlower, saved):
    exported = xnnlower("export", saved(tiny.detector), "-o", "m.pte")
    assert exported.status == 0, exported.stderr
    assert "1 delegate " in exported.stdout and "Against transformers on 2 inputs: 100.00%" in exported.stdout
    assert "Tensor.fromBlobUnsigned" in exported.stdout and "Tensor<UInt8>" in exported.stdout
    assert stock_runtime.load_module("m.pte").run_method("get_labels") == tiny.LABELS

    photograph = Image.fromarray(inputs.built_in(Medium.PHOTOGRAPH)[0]).resize((200, 150))
    Path("photos").mkdir()
    photograph.save("photos/plain.png")
    turned = Image.Exif()
    turned[0x112] = 6
    photograph.convert("RGBA").rotate(90, expand=True).save("photos/sideways.png", exif=turned)
    Path("photos/notes.txt").write_text("none")
    report = xnnlower("predict", "m.pte", "photos", "--json").json
    assert report["answers"][0] == report["answers"][1] and "notes.txt" in report["notes"][0]
    assert report["answers"][0]["boxes"][0]["label"] == 'a "dog"'

    assert 'a "dog", from (' in xnnlower("predict", "m.pte", "photos/plain.png", "-o", "boxes.png").stdout
    assert 0 < (np.asarray(Image.open("boxes.png")) != np.asarray(photograph)).mean() < 0.5
    assert xnnlower("predict", "m.pte", "photos/plain.png", "--threshold", 1).stdout == "No objects.\n"
    assert "also an input" in xnnlower("predict", "m.pte", "photos/plain.png", "-o", "photos/plain.png").error
    assert "draws one picture" in xnnlower("predict", "m.pte", "photos", "-o", "boxes.png").error
    assert "no image that can be read" in xnnlower("predict", "m.pte", "photos/notes.txt").error


def test_speech(xnnlower, saved):
    report = tools.export(saved(tiny.transcriber), "m.pte", language="de")
    assert report.agreement.share == 1 and "AsrModule(" in report.kotlin
    methods = read_pte("m.pte").methods
    encoded = methods["text_decoder"].input_values[1]
    assert encoded.sizes == (1, 100, 32) and len(methods["encoder"].outputs) == 1

    (sentence,) = inputs.built_in(Medium.RECORDING)
    samples = wavfile.read(sentence)[1]
    wavfile.write("backwards.wav", 16000, samples[::-1])
    wavfile.write("stereo.wav", 48000, np.tile(signal.resample_poly(samples / 2**15, 3, 1)[:, None], 2))
    wavfile.write("long.wav", 16000, np.tile(samples, 3))
    first, other, again, stereo, long = tools.predict(
        "m.pte", [sentence, "backwards.wav", sentence, "stereo.wav", "long.wav"]
    ).answers
    assert first == again != other, "a later recording on one load must not depend on an earlier one"
    assert stereo.text[:5] == first.text[:5] and len(long.text) > 2 * len(first.text)
    assert xnnlower("predict", "m.pte", sentence).stdout == first.text + "\n"
    assert "-o draws boxes" in xnnlower("predict", "m.pte", sentence, "-o", "a.png").error


def test_text(xnnlower, saved, monkeypatch):
    report = xnnlower("export", saved(tiny.embedder), "-o", "m.pte", "--inputs", "Owls", "--json").json
    assert report["agreement"]["inputs"] == 1 and report["form"]["prompt"] == "q: "
    assert "Cosine to the first: 1.0000" in xnnlower("predict", "m.pte", "Owls", "OWLS").stdout
    assert "empty" in xnnlower("predict", "m.pte", " ").error
    shutil.move("m.tokenizer", "elsewhere")
    assert "--tokenizer" in xnnlower("predict", "m.pte", "Owls").error
    answered = xnnlower("predict", "m.pte", "Owls " * 99, "--tokenizer", "elsewhere", "--json")
    assert len(answered.json["answers"][0]["embedding"]) == 8 and "first 48 tokens" in answered.stderr

    before = Path("m.pte").read_bytes()
    monkeypatch.setattr("xnnlower.hub.tasks.references.embedding", lambda *_: lambda text: Embedding([1.0] * 8))
    failed = xnnlower("export", saved(tiny.embedder), "-o", "m.pte")
    assert failed.status == 1 and "m.pte was not written: against transformers' answers" in failed.stderr
    assert Path("m.pte").read_bytes() == before and not Path("m.tokenizer").exists()


def test_another_file_is_refused(xnnlower):
    stored = Path(__file__).parents[1] / "end_to_end/stored/float_cnn.pte"
    assert "`xnnlower run` runs it" in xnnlower("predict", stored, "a.png").error


@pytest.mark.parametrize("content", [b"a\tb\n\nc\td", b"\xef\xbb\xbfa\tb\r\n\r\nc\td\r\n"])
def test_calibration_text_as_people_save_it(tmp_path, content):
    (tmp_path / "pairs.tsv").write_bytes(content)
    assert inputs.calibration_items(tmp_path, Medium.PAIR, []) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(("content", "message"), [("a\tb".encode("utf-16"), "UTF-8"), (b"a\tb\nc d", "line 2 ")])
def test_calibration_text_that_can_not_be_read(tmp_path, content, message):
    (tmp_path / "pairs.tsv").write_bytes(content)
    with pytest.raises(tools.ToolError, match=message):
        inputs.calibration_items(tmp_path, Medium.PAIR, [])


def test_a_files_name_stays_text_in_code():
    form, name = Form(Task.EMBEDDING, [1, 1], [1, 8]), 'a"${b}\\(c)\n.pte'
    kotlin, swift = snippets.kotlin(form, name, []), snippets.swift(form, name, [])
    assert r'"a\"\${b}\\(c)\u000a.pte"' in kotlin and r'"a\"${b}\\(c)\u{a}.pte"' in swift
    assert kotlin.count("\n") == snippets.kotlin(form, "m.pte", []).count("\n")
