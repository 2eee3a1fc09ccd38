"""How far a file may be from eager, and how near the float model a quantized one must stay."""

import dataclasses
import math
from collections.abc import Sequence

import torch

PLAIN = 1e-4  # A float32 model's error. Whatever allows more is an Allowance.
BY_DTYPE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
MIXED = 3e-2  # Arm sums in float16, and eager does not even round to it.
QUANTIZED = 5e-2
QUANTIZED_AGAINST_FLOAT = 0.25
MAGNIFIED_ROUNDING = 1e-3
LEAST_SQNR = 10.0  # In dB. Below it, the noise is a third of the signal.
# Of a float32 file's answers against those of transformers' pipeline.
LEAST_AGREEMENT = 0.95
ANSWER = 1e-3
ANSWER_ON_A_FRAME = 5e-2  # The pipeline rounds its resized image to whole levels, and the file does not.
_LAYERS_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Allowance:
    """Something that a check let pass, or did not look at."""

    name: str
    reason: str
    limit: float = math.inf  # The error that it allows.

    def __str__(self) -> str:
        limit = f", up to an error of {self.limit:.2g}" if math.isfinite(self.limit) else ""
        return f"Allowance used: {self.name}{limit}, since {self.reason}."


def asked_for(tolerance: float | None) -> Allowance | None:
    return None if tolerance is None else Allowance("tolerance", "it was asked for", tolerance)


def ruin_warning(what: str, sqnr: float, worst_layers: Sequence[str], advice: str) -> str:
    layers = f" The layers that lose most are {', '.join(worst_layers[:_LAYERS_NAMED])}." if worst_layers else ""
    damage = f"Quantizing leaves {what} at {sqnr:.1f} dB, and under {LEAST_SQNR:g} dB little of it is right."
    return f"{damage}{layers} {advice}"
