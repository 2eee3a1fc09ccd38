"""Runs a flat module on samples, node by node, and leaves the module and its state as they were."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.loading.programs import as_tensors
from xnnlower.loading.state import written_buffers
from xnnlower.support.tensors import to_numpy

Samples = Sequence[list[Any]]  # Each is flat, as the .pte takes it.


class Run(fx.Interpreter):
    """Starts from the model's initial state, which carries over from one sample to the next."""

    def __init__(self, module: fx.GraphModule, program: ExportedProgram) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._program, self._written = program, written_buffers(program)
        self._state: dict[str, torch.Tensor] = {}

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        if target in self._written:
            return self._state.setdefault(target, value.clone())
        return value.detach() if isinstance(value, torch.Tensor) else value

    def on(self, sample: list[Any], known: dict[fx.Node, Any] | None = None) -> list[Any]:
        return pytree.tree_leaves(self.run(*as_tensors(self._program, sample), initial_env=dict(known or {})))

    def afresh(self, sample: list[Any], known: dict[fx.Node, Any] | None = None) -> list[Any]:
        self._state.clear()
        return self.on(sample, known)


@torch.no_grad()
def watch(
    module: fx.GraphModule, program: ExportedProgram, samples: Samples, see: Callable[[fx.Node, torch.Tensor], None]
) -> Iterator[int]:
    """Shows `see` each tensor as it is computed, and yields each sample's number before it runs."""

    class Watcher(Run):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if isinstance(result, torch.Tensor) and node.op != "output":
                see(node, result)
            return result

    watcher = Watcher(module, program)
    for number, sample in enumerate(samples, 1):
        yield number
        watcher.on(sample)


@torch.no_grad()
def results_of(
    module: fx.GraphModule, program: ExportedProgram, samples: Samples, known: dict[fx.Node, Any] | None = None
) -> list[list[Any]]:
    """For each sample, the outputs as arrays. `known` holds nodes whose values need not be computed again."""
    run = Run(module, program)
    return [[to_numpy(result) for result in run.afresh(sample, known)] for sample in samples]
