"""Pretrained models, each with real inputs to calibrate on and others to be judged on."""

import dataclasses
import importlib.resources
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage.data
import timm
import torch
import transformers
from torchvision.transforms.v2 import functional

from benchmarks.application_models import LONGEST, MINILM, Embedder
from xnnlower.support.sounds import read_recording

# No photograph is on both sides.
CALIBRATION_PHOTOGRAPHS = (
    "astronaut",
    "coffee",
    "stereo_motorcycle",
    "hubble_deep_field",
    "grass",
    "coins",
    "page",
    "moon",
)
TEST_PHOTOGRAPHS = "chelsea", "rocket", "camera", "immunohistochemistry", "retina", "brick", "clock", "gravel"


@dataclasses.dataclass
class Task:
    model: torch.nn.Module
    calibration: list[tuple[np.ndarray, ...]]
    test: list[tuple[np.ndarray, ...]]
    dynamic_shapes: tuple | None = None

    def program(self):
        example = tuple(map(torch.from_numpy, self.calibration[0]))
        return torch.export.export(self.model.eval(), example, dynamic_shapes=self.dynamic_shapes)


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def crops(names, count, mean, deviation):
    random, results = np.random.default_rng(0), []
    for name in names:
        pixels = getattr(skimage.data, name)()
        pixels = np.atleast_3d(pixels[0] if isinstance(pixels, tuple) else pixels)
        image = torch.from_numpy(pixels).permute(2, 0, 1).expand(3, -1, -1) / 255
        for _ in range(count):
            size = int(min(image.shape[1:]) * random.uniform(0.5, 1))
            top, left = (int(random.integers(length - size + 1)) for length in image.shape[1:])
            crop = functional.resized_crop(image, top, left, size, size, [224, 224])
            results.append((functional.normalize(crop, mean, deviation)[None].contiguous().numpy(),))
    return results


def sentences(text):
    """Those of plain English, without code or headings."""
    found = (part for paragraph in text.split("\n\n") for part in re.split(r"(?<=[.?!])\s+", paragraph))
    joined = (" ".join(sentence.split()) for sentence in found)
    return list(dict.fromkeys(x for x in joined if re.fullmatch(r"[A-Z][A-Za-z0-9 ,;:'’-]{30,}[.?!]", x)))  # noqa: RUF001


def prose():
    """The language models' calibration text and half of Python's reference; then their held-out text and the rest."""
    shipped = importlib.resources.files("xnnlower.hub")
    manual = sentences("\n\n".join(text for _, text in sorted(topics.items())))
    seen, unseen = (
        sentences(shipped.joinpath(name).read_text("utf-8")) for name in ("calibration.txt", "held_out.txt")
    )
    return seen + manual[: len(manual) // 2], unseen + manual[len(manual) // 2 :][:100]


def minilm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batches = ([tokenizer(x, truncation=True, max_length=LONGEST, return_tensors="np") for x in xs] for xs in prose())
    calibration, test = ([(x.input_ids, x.attention_mask) for x in each] for each in batches)
    length = {1: torch.export.Dim("length", min=2, max=LONGEST)}
    return Task(Embedder(), calibration, test, (length, length))


def resnet18():
    statistics = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return Task(model, crops(CALIBRATION_PHOTOGRAPHS, 8, *statistics), crops(TEST_PHOTOGRAPHS, 4, *statistics))


def vit_base():
    statistics = [0.5] * 3, [0.5] * 3
    model = FirstOutput(transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"))
    return Task(model, crops(CALIBRATION_PHOTOGRAPHS, 6, *statistics), crops(TEST_PHOTOGRAPHS, 3, *statistics))


def recordings(calibrating, testing):
    """So many of each kind, at 16 kHz: the prose as espeak-ng reads it, in other voices for the test."""

    def spoken(texts, voices, count):
        for number in range(count):
            with tempfile.TemporaryDirectory() as folder:
                path, text = Path(folder, "speech.wav"), " ".join(texts[4 * number :][: 1 + number % 4])
                subprocess.run(["espeak-ng", "-v", voices[number % len(voices)], "-w", path, text], check=True)
                yield read_recording(path, 16000, [])

    seen, unseen = prose()
    calibration = spoken(seen, ["en-us", "en-gb+f2", "en-us+f4", "en-gb+m3", "en-029"], calibrating)
    return list(calibration), list(spoken(unseen, ["en-gb-scotland", "en-us+f3", "en-gb-x-rp+m5"], testing))


def whisper_encoder():
    name = "openai/whisper-tiny"
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)
    calibration, test = (
        [(features(wave, sampling_rate=16000, return_tensors="np").input_features,) for wave in waves]
        for waves in recordings(20, 8)
    )
    return Task(FirstOutput(transformers.WhisperModel.from_pretrained(name).encoder), calibration, test)


TASKS = {task.__name__: task for task in (minilm, resnet18, vit_base, whisper_encoder)}
