"""What an export will take, from the model's shape alone. The 4-bit factors fit exports of 135M to 4B weights."""

import shutil
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import torch

from xnnlower.hub.pretrained import Pretrained
from xnnlower.runtime.timing import seconds_taken
from xnnlower.support.errors import ToolError

_GIB = 2**30
_LIBRARIES = 2.0 * _GIB  # With a backward pass through a small model.
# Bytes for each weight, by its bits: in memory at the peak, and on disk for the rounded layers, a draft and the file.
_MEMORY = {4: 2.5, 8: 4.0, None: 13.0}
_DISK = {4: 2.3, 8: 3.0, None: 8.0}
_SECONDS_FOR_A_TENSOR = 0.5  # Of tracing and lowering.
_SECONDS_FOR_AN_EXPERT = 1.2  # The same, for each of its two matrices.
_SECONDS_FOR_A_WEIGHT = 3e-7  # Of reading, rounding and writing.


def check_resources(pretrained: Pretrained, bits: int | None, passes: int, folder: Path) -> str:
    """Refuse what cannot fit. Otherwise, a sentence on what it takes. `passes` counts tokens through the weights."""
    tensors = pretrained.weights()
    weights = sum(map(torch.numel, tensors))
    memory = _LIBRARIES + _MEMORY[bits] * weights
    # Adapted layers and experts are saved again in float32.
    saved = weights if pretrained.base != pretrained.name else sum(x.numel() for x in tensors if x.dim() > 2)
    disk = _DISK[bits] * weights + 4 * saved
    advice = "" if bits == 4 else "; --quantize int4 needs less"
    if memory > (total := psutil.virtual_memory().total):
        raise ToolError(
            f"exporting {pretrained.name} takes about {memory / _GIB:.1f} GiB of memory, and this computer has "
            f"{total / _GIB:.1f}{advice}"
        )
    if disk > (free := shutil.disk_usage(folder).free):
        raise ToolError(
            f"exporting {pretrained.name} takes about {disk / _GIB:.1f} GiB on the output's disk, which has "
            f"{free / _GIB:.1f} free{advice}"
        )
    products = passes * _seconds_for_a_product()
    experts = sum(len(x) for x in tensors if x.dim() == 3 and x.shape[1] > 1)
    lowering = len(tensors) * _SECONDS_FOR_A_TENSOR + experts * _SECONDS_FOR_AN_EXPERT
    seconds = lowering + weights * (_SECONDS_FOR_A_WEIGHT + products)
    return (
        f"{weights / 1e6:,.0f} million weights will take about {memory / _GIB:.1f} GiB of memory, "
        f"and roughly {max(round(seconds / 60), 1)} min."
    )


def _seconds_for_a_product() -> float:
    matrix = torch.ones(512, 512)
    return min(seconds_taken(lambda: matrix @ matrix) for _ in range(5)) / len(matrix) ** 3
