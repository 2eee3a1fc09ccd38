"""Finds the modules that must stay in float32 under `precision="fp16"`, by running the model in eager."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.calls import is_within, module_of, name_of
from xnnlower.loading.programs import flat_module, is_quantized
from xnnlower.partitioner.planning import unknown_modules
from xnnlower.quantization.measuring.interpreter import Run
from xnnlower.runtime.accuracy import relative_error
from xnnlower.support.errors import ToolError
from xnnlower.support.report import Progress

_HALF = torch.finfo(torch.float16)
# Other inputs will reach further than these did, and so may a sum on its way.
_LARGEST = _HALF.max / 4
_MASK = -1e9  # And below. The backend keeps masks in float32 by itself.
# What rounding the layers' operands and results may cost. Arm's float16 sums add about as much again.
_ALLOWED_ERROR = 1e-2
_ATTENTION = "aten.scaled_dot_product_attention"
_LAYERS = ("aten.linear", "aten.conv", "aten.addmm", "aten.mm", "aten.bmm", "aten.matmul", "aten.einsum", _ATTENTION)
_SAMPLES_FOR_LOSS = 4


def check_module_names(names: Sequence[str], programs: Iterable[ExportedProgram]) -> None:
    for program in programs:
        names = unknown_modules(program, names)
    if names:
        raise ToolError(f"the model has no module {names[0]} to keep in float32")


def fragile_modules(
    program: ExportedProgram, samples: Sequence[list[Any]], kept: Sequence[str], notes: list[str], progress: Progress
) -> list[str]:
    """`kept`, then the modules whose values near float16's limit, then as few as needed of those that lose most."""
    progress(f"Trying float16 on {len(samples)} sample(s)")
    module = flat_module(program)
    survey = _Survey(module, program)
    exact = _floats(survey, samples)
    found = [name for name in survey.overflowing if not is_within(name, kept)]
    _note(notes, found, "whose values come near the largest of float16")
    spared = [*kept, *found]
    named = dict.fromkeys(module_of(node) for node in module.graph.nodes if name_of(node).startswith(_LAYERS))
    layers = [name for name in named if not is_within(name, spared)]

    def error(is_rounded: Callable[[str], bool], count: int = _SAMPLES_FOR_LOSS) -> float:
        results = _floats(_Rounding(module, program, is_rounded), samples[:count])
        return max(map(relative_error, results, exact), default=0.0)

    def is_close_without(modules: Sequence[str]) -> bool:
        return error(lambda name: not is_within(name, [*spared, *modules])) <= _ALLOWED_ERROR

    # Any change to a quantized model flips roundings in it, which would hide what each layer loses.
    if is_quantized(program) or is_close_without([]):
        return spared
    progress(f"Ranking {len(layers)} layers by what float16 loses in them")
    layers.sort(key=lambda layer: -error(layer.__eq__, count=1))
    lossy = layers[: bisect.bisect_left(range(len(layers)), True, key=lambda count: is_close_without(layers[:count]))]
    _note(notes, lossy, "which lose most in float16")
    return [*spared, *lossy]


def _note(notes: list[str], modules: Sequence[str], reason: str) -> None:
    if modules:
        notes.append(f"Kept in float32 the modules {reason}: {', '.join(name or '(top level)' for name in modules)}.")


def _is_float32(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


@torch.no_grad()
def _floats(run: Run, samples: Sequence[list[Any]]) -> list[np.ndarray]:
    return [output.numpy(force=True) for sample in samples for output in run.afresh(sample) if _is_float32(output)]


class _Survey(Run):
    def __init__(self, module: fx.GraphModule, program: ExportedProgram) -> None:
        super().__init__(module, program)
        self.overflowing: dict[str, None] = {}
        self._large: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        values = [result]
        if name_of(node).startswith(_ATTENTION):
            query, key = self.fetch_args_kwargs_from_env(node)[0][:2]
            # No score exceeds the product of the longest two.
            values.append(query.norm(dim=-1).max() * key.norm(dim=-1).max() / math.sqrt(query.shape[-1]))
        if any(_is_float32(x) and ((x > _LARGEST) | ((x < -_LARGEST) & (x > _MASK))).any() for x in values):
            self._large.add(node)
        if node.op == "call_function" and not self._large.isdisjoint([node, *node.all_input_nodes]):
            self.overflowing[module_of(node)] = None
        return result


class _Rounding(Run):
    """Rounds the operands and result of each layer in the chosen modules."""

    def __init__(self, module: fx.GraphModule, program: ExportedProgram, is_rounded: Callable[[str], bool]) -> None:
        super().__init__(module, program)
        self._is_rounded = is_rounded

    def run_node(self, node: fx.Node) -> Any:
        if not (name_of(node).startswith(_LAYERS) and callable(node.target) and self._is_rounded(module_of(node))):
            return super().run_node(node)
        args, kwargs = pytree.tree_map_only(_is_float32, _rounded, self.fetch_args_kwargs_from_env(node))
        return pytree.tree_map_only(_is_float32, _rounded, node.target(*args, **kwargs))


def _rounded(values: torch.Tensor) -> torch.Tensor:
    """As on Arm, which takes denormals for zero."""
    half = torch.where(values.abs() < _HALF.tiny, 0, values.half().float())
    return torch.where(values <= _MASK, values, half)
