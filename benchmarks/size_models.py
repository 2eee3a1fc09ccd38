"""Whole models whose sizes vary with the input or its values, with seeded weights."""

import os
from typing import Any, NamedTuple
from unittest import mock

import skimage.data
import torch
import torchvision
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional

_MOST_TOKENS, _MOST_FRAMES = 256, 1024
_NO_ASSERTIONS = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}


class Case(NamedTuple):
    model: nn.Module
    dynamic_shapes: Any
    samples: dict[str, tuple[torch.Tensor, ...]]  # The first is the example.


def _calibrated(model: nn.Module, *shape: int) -> nn.Module:
    """Untrained batch norms let activations fade until nothing is left to compare."""
    torch.optim.swa_utils.update_bn([torch.randn(shape)], model)
    return model.eval()


def _frame(height: int, width: int) -> torch.Tensor:
    photo = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1)[None]
    return functional.interpolate(photo, (height, width), mode="bilinear")[0].permute(1, 2, 0).contiguous()


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=21)
        self.model = _calibrated(model, 2, 3, 256, 256)

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        return self.model(frame.permute(2, 0, 1)[None].float().contiguous() / 64 - 2)["out"]


def segmenter() -> Case:
    sizes = {0: Dim.DYNAMIC(min=64, max=1024), 1: Dim.DYNAMIC(min=64, max=1024)}
    samples = {f"{h}x{w}": (_frame(h, w),) for h, w in [(400, 600), (193, 257), (720, 960)]}
    return Case(Segmenter().eval(), (sizes,), samples)


class Speaker(nn.Module):
    """VITS with a vocoder of half the usual width. Its noise is an input, so that results can be compared."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.VitsModel(transformers.VitsConfig(upsample_initial_channel=256))
        del self.model.posterior_encoder
        for layer in self.model.modules():
            if nn.utils.parametrize.is_parametrized(layer):
                nn.utils.parametrize.remove_parametrizations(layer, "weight")

    def forward(self, tokens: torch.Tensor, timing_noise: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        model, mask = self.model, torch.ones(1, tokens.shape[1], 1)
        text = model.text_encoder(tokens, mask)
        # ONNX has no operator for the assertions in transformers' splines.
        with mock.patch("torch.randn", lambda *_: timing_noise), mock.patch.dict(os.environ, _NO_ASSERTIONS):
            log_durations = model.duration_predictor(text.last_hidden_state.mT, mask.mT, reverse=True, noise_scale=0.8)
        durations = log_durations.flatten().exp().ceil().clamp(1, _MOST_FRAMES // _MOST_TOKENS).long()
        priors = torch.cat([text.prior_means, text.prior_log_variances], 2)[0].repeat_interleave(durations, 0)
        frames = priors.shape[0]
        torch._check(frames >= 2)
        torch._check(frames <= _MOST_FRAMES)
        means, log_variances = priors.T[None].chunk(2, 1)
        latents = means + noise[..., :frames] * log_variances.exp() * model.noise_scale
        return model.decoder(model.flow(latents, torch.ones(1, 1, frames), reverse=True))[:, 0]


def speaker() -> Case:
    length = Dim.DYNAMIC(min=8, max=_MOST_TOKENS)
    samples = {
        f"{n} tokens": (torch.randint(1, 38, (1, n)), torch.randn(1, 2, n), torch.randn(1, 192, _MOST_FRAMES))
        for n in (48, 11, 120)
    }
    return Case(Speaker().eval(), ({1: length}, {2: length}, None), samples)


class Detector(nn.Module):
    """SSDLite: the 500 likeliest anchors are suppressed by class, and up to 100 are left."""

    def __init__(self) -> None:
        super().__init__()
        model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
        self.backbone, self.head, self.coder = model.backbone, model.head, model.box_coder
        images = torchvision.models.detection.image_list.ImageList(torch.zeros(1, 3, 320, 320), [(320, 320)])
        _calibrated(nn.Sequential(self.backbone, _Values(), self.head), 4, 3, 320, 320)
        self.register_buffer("anchors", model.anchor_generator(images, _Values()(self.backbone(images.tensors)))[0])

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        image = functional.interpolate(frame.permute(2, 0, 1)[None].float(), (320, 320), mode="bilinear")
        found = self.head(list(self.backbone(image / 64 - 2).values()))
        scores, labels = found["cls_logits"][0].softmax(-1)[:, 1:].max(-1)
        scores, best = scores.topk(500)
        boxes = self.coder.decode_single(found["bbox_regression"][0], self.anchors).clamp(0, 320)[best]
        kept = torchvision.ops.batched_nms(boxes, scores, labels[best], 0.55)[:100]
        return boxes[kept], scores[kept], labels[best][kept]


class _Values(nn.Module):
    def forward(self, features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        return list(features.values())


def detector() -> Case:
    sizes = {0: Dim.DYNAMIC(min=64, max=1080), 1: Dim.DYNAMIC(min=64, max=1920)}
    samples = {f"{h}x{w}": (_frame(h, w),) for h, w in [(400, 600), (193, 257), (720, 1280)]}
    return Case(Detector().eval(), (sizes,), samples)


CASES = {"lraspp": segmenter, "vits": speaker, "ssdlite": detector}
