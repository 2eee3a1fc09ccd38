"""What a decoder is calibrated on, and how much care its rounding gets."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch
from torch import fx

from xnnlower.hub import texts
from xnnlower.hub.pretrained import Pretrained
from xnnlower.judging.logits import sampled_surprise, with_positions
from xnnlower.quantization.graph.stored import copy_of
from xnnlower.quantization.journal import Journal
from xnnlower.quantization.searching.sensitive_rows import Budget
from xnnlower.quantization.searching.tuning import tune_scales
from xnnlower.quantization.searching.widths import Layer, quantize_weights
from xnnlower.support.files import FilePath
from xnnlower.support.report import Progress

_JOURNAL_VERSION = 3  # Of how layers are rounded and kept.
# With this share in 8 bits, the linears are as large as 4 bits with a 16-bit scale for every 32 weights.
_WIDE_SHARE = 1 / 8
_WIDE_SHARE_IF_SMALL = 0.155  # A small model loses most to rounding, and this makes its file some 3% larger.
_SENSITIVITY_SAMPLES = 4
_LONGEST_WITH_GRADIENTS = 256  # Tokens. A backward pass holds the results of every layer.
_MOST_WEIGHTS_TUNED = 750e6  # Writing text and tuning take several times as long as rounding.


@dataclasses.dataclass(frozen=True)
class Calibration:
    bits: int
    samples: list[torch.Tensor]
    context: int
    writes: bool  # Whether the model adds text of its own.
    tunes: bool

    @staticmethod
    def of(pretrained: Pretrained, bits: int, text: FilePath | None, context: int, notes: list[str]) -> Calibration:
        samples = texts.calibration_samples(pretrained.tokenizer, text, context, notes)
        tunes = bits < 8 and sum(map(torch.numel, pretrained.weights())) <= _MOST_WEIGHTS_TUNED
        return Calibration(bits, samples, context, tunes and text is None, tunes)

    @property
    def passes(self) -> int:
        """The work, as tokens that go once through the weights."""
        written = texts.OWN_TOKENS * self.writes
        # Writing reads the weights for every few tokens. Rounding runs the layers and sums their inputs' moments.
        # Tuning runs two models forward, and one back.
        return 4 * written + (sum(map(torch.numel, self.samples)) + written) * (2 + 3 * self.tunes)

    def quantize(
        self, module: fx.GraphModule, pretrained: Pretrained, kept: Path, scratch: Path, progress: Progress
    ) -> list[Layer]:
        """In place. An export that was interrupted goes on from the folder `kept`."""
        samples, tokens = self.samples, [each.tolist() for each in self.samples]
        journal = Journal(kept, (_JOURNAL_VERSION, pretrained.version(), self.bits, self.writes, tokens))
        if self.writes:
            if (own := journal.get("text")) is None:
                progress("Writing text to calibrate on")
                # Tracing has taken the first copy's cache away.
                own = texts.own_samples(pretrained.load(scratch, []), pretrained.tokenizer, samples, self.context)
                journal.put("text", own)
            samples = [*samples, *own]
        some = samples[:: -(-len(samples) // _SENSITIVITY_SAMPLES)]
        short = [with_positions(sample[:, :_LONGEST_WITH_GRADIENTS]) for sample in some]
        share = _WIDE_SHARE_IF_SMALL if self.tunes else _WIDE_SHARE
        budget = Budget(share, short, sampled_surprise) if self.bits < 8 else None
        original = copy_of(module)
        layers = quantize_weights(module, list(map(with_positions, samples)), self.bits, budget, progress, journal)
        if self.tunes:
            tune_scales(module, original, list(map(with_positions, _pieces(samples))), progress, journal)
        return layers


def _pieces(samples: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each begins with its sample's first token, which many models need, and on which attention rests."""
    return [
        torch.cat([sample[:, :1], piece], 1)
        for sample in samples
        for piece in sample[:, 1:].chunk(-(-(sample.shape[1] - 1) // _LONGEST_WITH_GRADIENTS) or 1, 1)
    ]
