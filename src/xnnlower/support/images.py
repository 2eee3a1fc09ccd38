"""Whatever image Pillow reads, as the uint8 pixels that an input takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from xnnlower.support.errors import ToolError

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow knows these by sight, but has no decoder for them, or would start another program.
_UNDECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
# Pillow brings these depths of a PNG to 8 bits, but leaves the colour that is marked transparent as it is stored.
_PNG_STEPS = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}


def is_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            _open(file)
    except Image.DecompressionBombError:
        return True  # Reading it says why it is too large.
    except Exception:  # A text that starts as an image does, with "BMW" say, fails in that format's own way.
        return False
    return True


def read_image(path: Path, dtype: np.dtype, sizes: Sequence[range], label: str) -> tuple[np.ndarray, list[str]]:
    """The last three axes of the input, and notes on what was assumed."""
    if dtype != np.uint8:
        raise ToolError(
            f"{label} is {dtype}, which does not say how to normalize the pixels of {path}; "
            "make that step part of the model, or save its result as .npy"
        )
    is_channel = [len(axis) == 1 and axis[0] in _MODES for axis in sizes]
    if len(sizes) not in (3, 4) or is_channel[-1] == is_channel[-3]:
        raise ToolError(f"the shape of {label} does not say which axes are the height, width and channels of {path}")
    heights, widths, channels = sizes[-3:] if is_channel[-1] else (*sizes[-2:], sizes[-3])
    notes: list[str] = []
    mode = _MODES[channels[0]]
    image = _as_shown(path, notes) if mode == "RGBA" else read_photograph(path, notes)
    size = int(np.clip(image.width, widths[0], widths[-1])), int(np.clip(image.height, heights[0], heights[-1]))
    notes.append(f"Read images as {mode}" + (f", stretched to fit {label}." if size != image.size else "."))
    pixels = np.atleast_3d(np.array(image.convert(mode).resize(size, Image.Resampling.BILINEAR)))
    return pixels if is_channel[-1] else pixels.transpose(2, 0, 1), notes


def read_photograph(path: Path, notes: list[str]) -> Image.Image:
    """Upright and opaque, in RGB."""
    image = _as_shown(path, notes)
    if np.asarray(image.getchannel("A")).min() < 255:
        notes.append("Put transparent images on white.")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Given a path, Pillow would map the file, which scrambles a grey TIFF that is stored on its side."""
    Image.init()
    return Image.open(file, formats=[name for name in Image.ID if name not in _UNDECODED])


def _as_shown(path: Path, notes: list[str]) -> Image.Image:
    """Upright, in RGBA."""
    with path.open("rb") as file, _open(file) as image:
        if getattr(image, "is_animated", False):
            notes.append("Read only the first frame of images that have several.")
        if image.format == "PNG" and "transparency" in image.info and (step := _PNG_STEPS.get(str(image.tile[0][3]))):
            key = np.multiply(image.info["transparency"], step).astype(int).tolist()
            image.info["transparency"] = tuple(key) if image.mode == "RGB" else key
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # Converting would clip these.
            return _in_8_bits(image, path, notes)
        return (image.convert("RGB") if image.mode == "LAB" else image).convert("RGBA")


def _in_8_bits(image: Image.Image, path: Path, notes: list[str]) -> Image.Image:
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    least, most = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        (bits, *_) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        notes.append(f"Scaled {bits}-bit pixels to 8 bits.")
        grey = values >> (bits - 8)
    elif image.mode == "F" and 0 <= least <= most <= 1:
        notes.append("Scaled float pixels from 0..1 to 0..255.")
        grey = (values * 255).round()
    elif 0 <= least <= most <= 255 and np.array_equal(values, values.round()):
        grey = values
    else:
        raise ToolError(
            f"{path} holds {'float' if image.mode == 'F' else 'signed or 32-bit'} pixels from {least:g} to {most:g}, "
            "and does not say which value is white; save it with 8 or 16 bits, or as floats from 0 to 1"
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    alpha = np.where(values == image.info.get("transparency", np.nan), 0, 255)
    return Image.fromarray(np.dstack([grey, alpha]).astype(np.uint8)).convert("RGBA")
