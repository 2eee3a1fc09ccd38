"""Draws boxes, masks and depth."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from xnnlower.hub.tasks.forms import Task
from xnnlower.judging.answers import Answer, Boxes, Depth, Segments, sampled
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath, replacing

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps of it around the colour wheel keep any few hues far apart.
_NAMED_SHARE = 0.01


def check_drawable(task: Task, count: int, path: FilePath) -> None:
    if task not in (Task.DETECTION, Task.SEGMENTATION, Task.DEPTH):
        raise ToolError(f"-o draws boxes, masks or depth, and this file is for {task}; --json gives its answer as data")
    if count != 1:
        raise ToolError(f"-o draws one picture, and there are {count} photographs")
    if _format_of(path) not in Image.SAVE:
        raise ToolError(f"-o names a picture, so {path} must end in .png, .jpg or the like")


def save(frame: np.ndarray, answer: Answer, labels: Sequence[str], path: FilePath) -> None:
    picture = Image.fromarray(frame)
    if isinstance(answer, Boxes):
        _draw_boxes(picture, answer, labels)
    elif isinstance(answer, Segments):
        picture = _with_masks(picture, answer, labels)
    elif isinstance(answer, Depth):
        levels = 255 * (answer.depths - answer.least) / ((answer.most - answer.least) or 1)
        grey = Image.fromarray(levels.astype(np.uint8)).resize(picture.size, Image.Resampling.BILINEAR)
        picture = ImageOps.colorize(grey, "midnightblue", "lightyellow", "crimson")
    with failing_as(f"can't write {path}"), replacing(path) as file:
        picture.save(file, _format_of(path))


def _format_of(path: FilePath) -> str | None:
    return Image.registered_extensions().get(Path(path).suffix.lower())


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, 1))


def _draw_boxes(picture: Image.Image, answer: Boxes, labels: Sequence[str]) -> None:
    for box in reversed(answer.boxes):
        colour = _colour(labels.index(box.label))
        ImageDraw.Draw(picture).rectangle(box.corners, outline=colour, width=max(2, max(picture.size) // 300))
        _caption(picture, box.corners[0], box.corners[1], f"{box.label} {box.score:.0%}", colour)


def _with_masks(picture: Image.Image, answer: Segments, labels: Sequence[str]) -> Image.Image:
    classes = sampled(answer.classes, picture.size[::-1])
    palette = np.array([_colour(number) for number in range(len(labels))], np.uint8)
    picture = Image.blend(picture, Image.fromarray(palette[classes]), 0.5)
    for number in np.flatnonzero(np.bincount(classes.ravel()) >= _NAMED_SHARE * classes.size).tolist():
        rows, columns = np.nonzero(classes == number)
        # The middle of a ring or of two parts lies outside them, so this is the pixel nearest to it.
        nearest = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
        _caption(picture, columns[nearest], rows[nearest], labels[number], _colour(number))
    return picture


def _caption(picture: Image.Image, left: float, top: float, text: str, colour: tuple[int, ...]) -> None:
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(max(12, max(picture.size) // 50))
    _, _, width, height = draw.textbbox((0, 0), text, font)
    left, top = max(min(left, picture.width - width), 0), max(min(top, picture.height - height), 0)
    draw.rectangle((left, top, left + width, top + height), colour)
    draw.text((left, top), text, "black", font)
