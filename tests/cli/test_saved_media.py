"""Images, sound and folders as people save them."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

from xnnlower import tools
from xnnlower.support.arrays import Slot, fit, read_arrays, with_folders_listed
from xnnlower.support.errors import ToolError

RAMP = (np.arange(48).reshape(6, 8) * 5).astype(np.uint8)
GREY, INK = Image.fromarray(RAMP), Image.fromarray(np.dstack([0 * RAMP, RAMP]))
DEEP = Image.fromarray(RAMP.astype(np.uint16) * 257)
KEYED = np.where(RAMP == 10, 255, RAMP)


def read(path, dtype, *sizes, notes=None):
    slot = Slot("x", np.dtype(dtype), tuple(range(n, n + 1) if isinstance(n, int) else n for n in sizes))
    return fit(read_arrays(path), [slot], [] if notes is None else notes)[0]


def up_to(*bounds):
    """As a .pte gives the sizes of an input of which any axis varies."""
    return [range(1, bound + 1) for bound in bounds]


def with_palette_of_ink():
    image = Image.frombytes("P", (8, 6), RAMP.tobytes())
    image.putpalette([0] * 768)
    return image


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


IMAGES = {
    "rgba.png": (INK.convert("RGBA"), {}, 255 - RAMP),
    "grey_alpha.png": (INK, {}, 255 - RAMP),
    "rgba.webp": (INK.convert("RGBA"), {"lossless": True}, 255 - RAMP),
    "rgba.tif": (INK.convert("RGBA"), {}, 255 - RAMP),
    "palette_alpha.png": (with_palette_of_ink(), {"transparency": bytes(range(256))}, 255 - RAMP),
    "keyed.gif": (GREY.convert("P"), {"transparency": 10, "optimize": False}, KEYED),
    "keyed_grey.png": (GREY, {"transparency": 10}, KEYED),
    "keyed_rgb.png": (GREY.convert("RGB"), {"transparency": (10, 10, 10)}, KEYED),
    "keyed_deep.png": (DEEP, {"transparency": 2570}, KEYED),
    "bits.png": (Image.fromarray(RAMP > 99), {}, (RAMP > 99) * 255),
    "deep.png": (DEEP, {}, RAMP),
    "deep.pgm": (DEEP, {}, RAMP),
    "deep.tif": (DEEP, {}, RAMP),
    "big_endian.tif": (Image.fromarray((RAMP.astype(int) * 256).astype(">u2")), {}, RAMP),
    "zero_is_white.tif": (DEEP, {"tiffinfo": {262: 0}}, 255 - RAMP),
    "float.tif": (Image.fromarray(RAMP / np.float32(255)), {}, RAMP),
    "bytes_as_float.tif": (GREY.convert("F"), {}, RAMP),
    "bytes_as_int32.tif": (GREY.convert("I"), {}, RAMP),
    "cmyk.tif": (GREY.convert("CMYK"), {}, RAMP),
    "cmyk.jpg": (GREY.convert("CMYK"), {"quality": 100}, RAMP),
    "lab.tif": (GREY.convert("RGB").convert("LAB"), {}, RAMP),
    "animated.gif": (GREY, {"save_all": True, "append_images": [GREY.rotate(180)]}, RAMP),
    "plain.tga": (GREY, {}, RAMP),
    "turned.png": (*turned(GREY), RAMP),
    "turned_deep.png": (*turned(DEEP), RAMP),
    "turned.tif": (*turned(GREY.convert("RGB")), RAMP),
    "turned_grey.tif": (*turned(GREY), RAMP),
    "no_suffix": (GREY, {"format": "PNG"}, RAMP),
    "image.wav": (GREY, {"format": "PNG"}, RAMP),
    "image.npy": (GREY, {"format": "BMP"}, RAMP),
}


@pytest.mark.parametrize("name", IMAGES)
def test_image_gives_the_pixels_that_a_viewer_shows(tmp_path, name):
    image, options, shown = IMAGES[name]
    image.save(tmp_path / name, **options)
    rounding = name in ("cmyk.jpg", "lab.tif")
    for channels in (1, 3):
        pixels = read(tmp_path / name, "uint8", 6, 8, channels).astype(int)
        assert np.abs(pixels - shown[..., None]).max() <= rounding


@pytest.mark.parametrize(
    ("bits", "colour", "row", "key", "other"),
    [
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (16, 2, b"\x10\x20" * 3 + b"\x20\x10" * 3, b"\x10\x20" * 3, 32),
    ],
)
def test_transparent_colour_of_a_png_at_any_depth(tmp_path, bits, colour, row, key, other):
    header = struct.pack(">IIBBBBB", 2, 1, bits, colour, 0, 0, 0)
    chunks = [b"IHDR" + header, b"tRNS" + key, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    (path := tmp_path / "two.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert read(path, "uint8", range(1, 9), 2, 3)[0, :, 0].tolist() == [255, other]


def test_transparency_is_kept_for_four_channels_and_noted_otherwise(tmp_path):
    INK.save(path := tmp_path / "ink.png")
    np.testing.assert_array_equal(read(path, "uint8", 6, 8, 4), INK.convert("RGBA"))
    read(path, "uint8", 6, 8, 3, notes=(notes := []))
    assert notes == ["Put transparent images on white.", "Read images as RGB."]


@pytest.mark.parametrize(
    "values", [RAMP / np.float32(37), RAMP - np.float32(9), RAMP * np.float32("nan"), RAMP * np.int32(999)]
)
def test_pixels_with_no_known_white_are_refused(tmp_path, values):
    Image.fromarray(values).save(path := tmp_path / "depth.tif")
    with pytest.raises(ToolError, match=r"depth\.tif holds .* which value is white"):
        read(path, "uint8", 6, 8, 3)


@pytest.mark.parametrize("content", [b"\0\0\0\x18ftypheic" + bytes(99), b"fLaC" + bytes(99), b"", b"\x89HDF\r\n\x1a\n"])
def test_other_formats_are_refused_by_name(tmp_path, content):
    (path := tmp_path / "saved.jpg").write_bytes(content)
    with pytest.raises(ToolError, match=r"saved\.jpg: .* is not .* nor an image that Pillow reads"):
        read(path, "uint8", 6, 8, 3)


def test_image_that_is_cut_short_is_refused_by_name(tmp_path):
    GREY.save(path := tmp_path / "half.bmp")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ToolError, match=r"can't read .*half\.bmp"):
        read(path, "uint8", 6, 8, 3)


@pytest.mark.parametrize("half", [np.uint8(192), np.int16(2**14), np.int32(2**30), np.float32(0.5), np.float64(0.5)])
def test_sound_of_any_depth_and_name(tmp_path, half):
    wavfile.write(path := tmp_path / "recording", 16000, np.full(200, half))
    np.testing.assert_array_equal(read(path, "float32", 1, 160), np.full((1, 160), 0.5))


@pytest.mark.parametrize(("samples", "fault"), [(np.zeros(0), "empty"), (np.zeros((0, 2)), "empty"), ([np.nan], "NaN")])
def test_recording_without_sound_is_refused(tmp_path, samples, fault):
    wavfile.write(path := tmp_path / "take.wav", 16000, np.float32(samples))
    with pytest.raises(ToolError, match=rf"take\.wav .*{fault}"):
        read(path, "float32", 1, 160)


def test_samples_reach_waveforms_and_no_features(tmp_path):
    wavfile.write(path := tmp_path / "speech.wav", 16000, np.ones(9000, np.int16))
    (any_count,) = up_to(3000)
    for sizes in (up_to(1, 4000), up_to(8, 1, 4000), up_to(4, 512), up_to(32, 16000), (any_count, 512)):
        assert read(path, "float32", *sizes).size >= 160
    bounded = up_to(1, 80, 3000), up_to(1, 3000, 80), up_to(80, 3000), up_to(3000, 80), up_to(4, 1, 64, 101)
    for sizes in (*bounded, (1, any_count, 257), (any_count, 40), (1, 80)):
        with pytest.raises(ToolError, match=r"no waveform.*speech\.wav"):
            read(path, "float32", *sizes)


def test_folder_follows_links_and_names_what_it_skips(tmp_path):
    folder, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for name in ("photos/b.gif", "photos/a.png/c", "photos/.cache/d.png", "photos/._b.png", "elsewhere/e.png", "f.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        GREY.save(tmp_path / name, format="PNG")
    links = {"linked": elsewhere, "twice": elsewhere, "here": folder, "up": tmp_path, "f.png": tmp_path / "f.png"}
    for name, target in (links | {"gone.png": tmp_path / "gone", "loop": folder / "loop"}).items():
        (folder / name).symlink_to(target)
    (elsewhere / "back").symlink_to(folder)
    (folder / "labels.txt").write_text("BMW\nFiat\n" * 9)
    os.mkfifo(folder / "pipe.png")
    found = with_folders_listed(folder, notes := [])
    assert [str(path.relative_to(folder)) for path in found] == ["a.png/c", "b.gif", "f.png", "linked/e.png"]
    assert len(notes) == 1 and notes[0].endswith(": gone.png, labels.txt, loop, pipe.png, up.")


@pytest.mark.usefixtures("one_process")
def test_tools_name_what_they_skip_in_inputs_and_in_calibration_data(tmp_path):
    for name in ("inputs", "calibration"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text("labels")
        np.save(tmp_path / name / "x.npy", np.float32([[1, 2]]))
    model, pte, inputs = (torch.nn.Linear(2, 2).eval(), torch.ones(1, 2)), tmp_path / "model.pte", tmp_path / "inputs"
    options = {"inputs": inputs, "calibration": tmp_path / "calibration", "precision": "fp16", "check": False}
    lowered, ran = " ".join(tools.lower(model, pte, **options).notes), " ".join(tools.run(pte, inputs).notes)
    assert "inputs.txt" in lowered and "calibration.txt" in lowered and "inputs.txt" in ran


def test_folder_without_inputs_says_what_it_holds(tmp_path):
    (tmp_path / "IMG_1.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ToolError, match=r"holds no .*, only IMG_1\.heic"):
        with_folders_listed(tmp_path, [])
