"""Classification, detection, segmentation and depth, from a uint8 frame."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from xnnlower.hub.tasks import probing, references
from xnnlower.hub.tasks.forms import LARGEST_SIDE, SMALLEST_SIDE, Form, Task
from xnnlower.hub.tasks.resizing import Fit, Resizer
from xnnlower.hub.tasks.scores import scores_of
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.wrapped import Function, Method, Wrapped, varying_axes
from xnnlower.support.errors import ToolError, failing_as

_USUAL_FRAME = 480, 640

# From the network's outputs, its configuration, the frame and the network's pixels to the file's results.
Decode = Callable[[Any, Any, torch.Tensor, torch.Tensor], Any]


def _classes(outputs: Any, config: Any, frame: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    return scores_of(outputs.logits[0], config)


def _boxes(outputs: Any, config: Any, frame: torch.Tensor, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Some detectors have one more class, for no object. The others score each class apart."""
    logits = outputs.logits[0]
    has_no_object = logits.shape[1] > config.num_labels
    scores, labels = (logits.softmax(1)[:, :-1] if has_no_object else logits.sigmoid()).max(1)
    centre, size = outputs.pred_boxes[0].split(2, 1)
    extent = torch.stack([torch.scalar_tensor(frame.shape[axis], dtype=torch.float32) for axis in (1, 0, 1, 0)])
    return scores, labels.int(), torch.cat([centre - size / 2, centre + size / 2], 1) * extent


def _class_map(outputs: Any, config: Any, frame: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(outputs.logits, pixels.shape[2:], mode="bilinear").argmax(1)[0].int()


def _depths(outputs: Any, config: Any, frame: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    return outputs.predicted_depth[0]


_DECODINGS: dict[Task, Decode] = {
    Task.IMAGE_CLASSIFICATION: _classes,
    Task.DETECTION: _boxes,
    Task.SEGMENTATION: _class_map,
    Task.DEPTH: _depths,
}


class _OnAFrame(nn.Module):
    def __init__(self, preparation: Resizer, model: Any, decode: Decode) -> None:
        super().__init__()
        self.preparation, self.model, self.decoding = preparation, model, Function(decode)

    def forward(self, frame: torch.Tensor) -> Any:
        prepared = self.preparation(frame)
        return self.decoding(self.model(**prepared), self.model.config, frame, prepared["pixel_values"])


def wrap(task: Task, auto_class: Any, source: Source, wishes: Wishes) -> Wrapped:
    fixed = wishes.frame[::-1] if wishes.frame else None
    processor = source.image_processor
    try:
        with failing_as("its image processor fails"):
            # A network's size can't follow the frame's, so such a file is made for one shape.
            best = (fixed or _USUAL_FRAME) if probing.follows_proportions(processor) else None
            recipe = probing.recipe_of(processor, best)
    except ToolError as error:
        raise source.refusal(str(error)) from error
    model, notes = source.load(auto_class), []
    if best and not fixed:
        is_contained = task is Task.DETECTION and "pixel_mask" in inspect.signature(model.forward).parameters
        recipe = dataclasses.replace(recipe, fit=Fit.CONTAIN if is_contained else Fit.STRETCH)
        notes.append(
            f"The network takes {recipe.size[1]}x{recipe.size[0]} pixels, as for a frame of 4:3. A frame of other "
            f"proportions is {'padded' if is_contained else 'stretched'} to that. --frame makes a file for your camera."
        )
    least, most = ([*(fixed or (side, side)), 3] for side in (SMALLEST_SIDE, LARGEST_SIDE))
    form = Form(task, least, most, [] if task is Task.DEPTH else source.labels, best_frame=list(fixed or best or ()))
    method = Method(_OnAFrame(Resizer(recipe), model, _DECODINGS[task]), (varying_axes(form),))
    return Wrapped(form, model, {"forward": method}, references.on_frames(form, model, processor), notes=notes)
