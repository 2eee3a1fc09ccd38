import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from torch import nn
from torch.export import Dim

from tests.cli import models
from tests.lowering import Model, export
from xnnlower import tools
from xnnlower.support.arrays import Slot, fit, read_arrays

pytestmark = pytest.mark.usefixtures("one_process")


def read(path, dtype, *sizes):
    slot = Slot("x", np.dtype(dtype), tuple(range(n, n + 1) if isinstance(n, int) else n for n in sizes))
    return fit(read_arrays(path), [slot], [])[0]


def test_image_takes_the_layout_of_its_input(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "photo.PNG")
    np.testing.assert_array_equal(read(path, "uint8", 6, 8, 3), pixels)
    np.testing.assert_array_equal(read(path, "uint8", 1, 3, range(2, 99), 8)[0], pixels.transpose(2, 0, 1))
    assert read(path, "uint8", 1, 12, 5, 1).shape == (1, 12, 5, 1)
    with pytest.raises(tools.ToolError, match="does not say how to normalize"):
        read(path, "float32", 1, 3, 6, 8)
    with pytest.raises(tools.ToolError, match="does not say which axes"):
        read(path, "uint8", 3, 6, 3)


def test_photograph_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 6)).save(path := tmp_path / "photo.jpg", exif=exif)
    assert read(path, "uint8", range(2, 99), range(2, 99), 3).shape == (8, 6, 3)


def test_sound_is_mixed_scaled_and_padded(tmp_path):
    wavfile.write(path := tmp_path / "speech.wav", 16000, np.array([[2**14, 0], [-(2**15), -(2**15)]], np.int16))
    np.testing.assert_array_equal(read(path, "float32", 1, 3), [[0.25, -1, 0]])
    with pytest.raises(tools.ToolError, match="no waveform"):
        read(path, "float32", 1, 80, 300)
    path.write_text("no sound")
    with pytest.raises(tools.ToolError, match="can't read"):
        read(path, "float32", 3)


def test_verify_takes_a_folder_of_samples(tmp_path):
    for shade in (0, 100, 200):
        Image.new("RGB", (9, 9), (shade, 0, 0)).save(tmp_path / f"{shade}.png")
    model = Model(lambda frame: (frame.float() / 255).mean((0, 1))), torch.zeros(5, 6, 3, dtype=torch.uint8)
    report = tools.verify(model, inputs=tmp_path)
    assert (
        report.passed
        and len(report.checks) == 3
        and report.notes == ["Read images as RGB, stretched to fit input inputs_0."]
    )


def test_verify_takes_samples_along_the_first_axis(files):
    report = tools.verify(models.cnn(), files / "cnn.pte", np.random.default_rng(0).random((6, 3, 8, 8), np.float32))
    assert report.passed and len(report.checks) == 3


def test_profile_follows_the_inputs_through_a_partly_delegated_file(tmp_path):
    model = Model(lambda m, ids: m.layer(m.table(ids)), table=nn.Embedding(9, 16), layer=nn.Linear(16, 16))
    program = export(model, [torch.tensor([1, 2, 3, 4])], [{0: Dim("length", max=500)}])
    tools.lower(program, tmp_path / "out.pte", check=False)
    lookup, layer = tools.profile(tmp_path / "out.pte", np.array([5, 6, 7]), runs=2).operators
    assert (lookup.name, lookup.output_shapes) == ("aten::embedding.out", ((3, 16),)) and lookup.milliseconds > 0
    assert (layer.module, layer.output_shapes) == ("layer", ((3, 16),))


def costly_and_trifling():
    model = Model(lambda m, x, ids: (m.layer(x).erf(), ids + 1), layer=nn.Linear(64, 64))
    return model, (torch.randn(64, 64), torch.arange(3))


def test_explain_leads_with_what_costs_time(xnnlower):
    short, whole = (xnnlower("explain", f"{__name__}:costly_and_trifling", *flags).stdout for flags in ([], ["--all"]))
    assert "aten.erf" in short.split("\n\n")[1] and "aten.add" not in short and "1 add" in short.splitlines()[-1]
    assert "aten.add" in whole
