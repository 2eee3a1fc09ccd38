"""From a decoder's graph to the bytes of a .pte."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.hub.decoders.caching import add_caches
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.pipeline.building import to_edge, to_pieces
from xnnlower.quantization.graph.deferred import Deferred, loaded
from xnnlower.quantization.graph.stored import replace_tensors
from xnnlower.support.errors import failing_as
from xnnlower.support.report import Progress


@torch.no_grad()
def lower_decoder(
    module: fx.GraphModule, form: LanguageModel, partitioner: Any, progress: Progress
) -> Sequence[bytes | memoryview]:
    """The file, in pieces. The module is used up."""
    progress("Adding the cache")
    add_caches(module, form)
    replace_tensors(module, _in_memory)
    example = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    sizes = {1: torch.export.Dim("tokens", min=1, max=form.chunk)}, None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "_check_is_size")  # About a call in ExecuTorch's own cache operator.
        with failing_as("torch.export can't trace the model with a cache"):
            program = torch.export.export(module, example, dynamic_shapes=sizes)
        progress("Lowering")
        edge = to_edge(program, partitioner, form.constant_methods())
        progress("Planning memory")
        return to_pieces(edge)


def _in_memory(weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(loaded(weight), requires_grad=False) if isinstance(weight, Deferred) else weight
