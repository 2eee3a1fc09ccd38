"""DETR from a camera's uint8 frame to labelled boxes, with the resizing and the decoding inside the file.

python examples/detect.py [photograph.jpg]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional
from transformers import DetrForObjectDetection, DetrImageProcessor

from xnnlower import tools
from xnnlower.stock import runtime as stock_runtime

NAME = "facebook/detr-resnet-50"
HEIGHT, WIDTH = 384, 576
CONFIDENT = 0.9


class Detector(nn.Module):
    def __init__(self, detr: DetrForObjectDetection, processor: DetrImageProcessor) -> None:
        super().__init__()
        self.detr = detr
        self.register_buffer("mean", torch.tensor(processor.image_mean).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor(processor.image_std).view(3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A score, a label and the corners in pixels, for each of 100 guesses."""
        image = frame.permute(2, 0, 1)[None].float()
        image = functional.interpolate(image, (HEIGHT, WIDTH), mode="bilinear", antialias=True)
        found = self.detr((image / 255 - self.mean) / self.deviation)
        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)
        centre, size = found.pred_boxes[0].split(2, 1)
        pixels = torch.tensor([frame.shape[1], frame.shape[0]] * 2)
        return scores, labels, torch.cat([centre - size / 2, centre + size / 2], 1) * pixels


def pretrained() -> tuple[DetrForObjectDetection, DetrImageProcessor]:
    return DetrForObjectDetection.from_pretrained(NAME).eval(), DetrImageProcessor.from_pretrained(NAME)


@torch.no_grad()
def main() -> int:
    # "coffee" is by Rachel Michetti, CC0, as shipped with scikit-image.
    photo = ImageOps.exif_transpose(Image.open(sys.argv[1])) if sys.argv[1:] else Image.fromarray(skimage.data.coffee())
    photo = photo.convert("RGB")
    frame = torch.from_numpy(np.array(photo))
    detr, processor = pretrained()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "detr.pte")
        tools.lower((Detector(detr, processor), (frame,)), path)
        scores, labels, boxes = stock_runtime.load(path)(frame)

    prepared = processor(photo, size={"height": HEIGHT, "width": WIDTH}, return_tensors="pt")
    (original,) = processor.post_process_object_detection(detr(**prepared), 0, [frame.shape[:2]])
    kept = scores > CONFIDENT
    for score, label, box in zip(scores[kept], labels[kept], boxes[kept], strict=True):
        print(f"{detr.config.id2label[int(label)]:15}{score:6.1%}  {box.round().int().tolist()}")
    # The original rounds its resized image to whole levels, which moves a box a little.
    distance = max((boxes - original["boxes"])[kept].abs().flatten().tolist(), default=0) / max(photo.size)
    agree = torch.equal(labels[kept], original["labels"][kept]) and distance < 0.01
    print(f"transformers {'agrees' if agree else 'DISAGREES'}: corners differ by {distance:.2%} of the image at most.")
    return not agree


if __name__ == "__main__":
    sys.exit(main())
