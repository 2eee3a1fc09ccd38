"""From a waveform to what a speech model takes, as its feature extractor does it."""

from typing import Any

import numpy as np
import torch
from torch import nn

from xnnlower.hub.tasks.sources import Source
from xnnlower.support.errors import failing_as

_LONGEST_SECONDS = 30
_SHORTEST_SECONDS = 0.1
_TOLERANCE = 1e-3  # Of the largest feature.


class _Samples(nn.Module):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.normalizes = getattr(extractor, "do_normalize", False)

    def forward(self, waveform: torch.Tensor) -> torch.Tensor:
        samples = waveform[:, :, 0]
        if not self.normalizes:
            return samples
        centred = samples - samples.mean(1, keepdim=True)
        return centred / ((centred * centred).mean(1, keepdim=True) + 1e-7).sqrt()


class _LogMels(nn.Module):
    """Of a window of a fixed length, which silence fills."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.length, self.hop = extractor.n_samples, extractor.hop_length
        self.window = nn.Buffer(torch.hann_window(extractor.n_fft))
        self.bank = nn.Buffer(torch.tensor(extractor.mel_filters).float())

    def forward(self, waveform: torch.Tensor) -> torch.Tensor:
        samples = nn.functional.pad(waveform.flatten(), (0, self.length))[: self.length]
        spectrum = torch.stft(samples[None], len(self.window), self.hop, window=self.window, return_complex=True)
        powers = torch.view_as_real(spectrum).square().sum(-1).transpose(1, 2)[:, :-1]
        bels = (powers @ self.bank).clamp(min=1e-10).log10().transpose(1, 2)
        return torch.maximum(bels, bels.amax((1, 2), keepdim=True) - 8) / 4 + 1


def features_of(source: Source) -> tuple[nn.Module, list[int], list[int]]:
    """The module, and the smallest and largest shapes that it takes. They are as Android's AsrModule has them."""
    extractor = source.feature_extractor
    rate, has_window = extractor.sampling_rate, hasattr(extractor, "n_samples") and hasattr(extractor, "mel_filters")
    probe = np.random.default_rng(0).normal(0.01, 0.1, rate).astype(np.float32)
    with failing_as(f"the feature extractor of {source.name} fails"):
        module = _LogMels(extractor) if has_window else _Samples(extractor)
        expected = extractor(probe, sampling_rate=rate, return_tensors="pt")[extractor.model_input_names[0]]
        result = module(torch.from_numpy(probe)[None, :, None])
    if result.shape != expected.shape or not (result - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise source.refusal(f"its {type(extractor).__name__} gives neither samples nor the log-mels of a fixed window")
    if has_window:
        return module, [1, 1, 1], [1, extractor.n_samples, 1]
    return module, [1, int(_SHORTEST_SECONDS * rate), 1], [1, _LONGEST_SECONDS * rate, 1]
