"""From a decoder's graph to the bytes of a .pte."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import fx

from xnnlower.llm.caching import RING, add_caches
from xnnlower.llm.files import LanguageModel
from xnnlower.serialization.sharing import share_constants_with_delegates
from xnnlower.stock import runtime as stock_runtime  # noqa: F401  (the quantized lookup needs its kernel's schema)
from xnnlower.support.errors import failing_as
from xnnlower.support.report import Progress


@torch.no_grad()
def lower_decoder(
    module: fx.GraphModule, form: LanguageModel, partitioner: Any, progress: Progress
) -> Sequence[bytes | memoryview]:
    """The file, in pieces. The module is used up."""
    with warnings.catch_warnings():
        # ExecuTorch warns that the caches start with arbitrary bytes, and about a call in its own cache operator.
        warnings.filterwarnings("ignore", "Mutation on a buffer|_check_is_size")
        return share_constants_with_delegates(_lowered(module, form, partitioner, progress))


def _lowered(module: fx.GraphModule, form: LanguageModel, partitioner: Any, progress: Progress) -> bytes:
    progress("Adding the cache")
    add_caches(module, form)
    example = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    sizes = {1: torch.export.Dim("tokens", min=1, max=form.chunk)}, None
    with failing_as("torch.export can't trace the model with a cache"):
        program = torch.export.export(module, example, dynamic_shapes=sizes)
    progress("Lowering")
    with failing_as("lowering failed"):
        edge = to_edge_transform_and_lower(
            program,
            partitioner=[partitioner],
            constant_methods=form.constant_methods(),
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    progress("Planning memory")
    with failing_as("ExecuTorch could not write the program"):
        return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([RING])])).buffer
