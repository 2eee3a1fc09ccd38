"""Checks a quantized program one layer at a time, each on the very inputs that the runtime gave it.

One activation that rounds the other way changes many in the next layer, so two right runs drift apart, and their
outputs can't tell a fault from that drift. A twin of the program therefore returns every tensor that gets rounded.
Eager computes each from the twin's earlier ones, so nothing adds up, and the two must agree to a step.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xnnlower.backend.reading.calls import arguments_of, module_of, name_of, operator_of, value_of
from xnnlower.judging.comparing import last_outputs
from xnnlower.judging.divergence import Divergence, divergence_at
from xnnlower.loading.programs import export_like, flat_module, is_quantization
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.quantization.graph.parts import CARRIERS
from xnnlower.quantization.measuring.interpreter import Run
from xnnlower.stock.process import StockProcess
from xnnlower.stock.runner import Runner
from xnnlower.support.errors import failing_as
from xnnlower.support.tensors import to_torch

_STATIC = "quantized_decomposed.quantize_per_tensor.default"
_LEAST_ALLOWED = 2e-3  # By root mean square, as a share of the tensor's.
# The runtime may round a dynamic layer's input by image or by pixel, where eager does by tensor.
_DYNAMIC_SPREAD = 1.5


@dataclasses.dataclass(frozen=True)
class LayerCheck:
    outputs: Sequence[Any]  # The twin's.
    problem: str = ""
    divergence: Divergence | None = None


class Twin:
    def __init__(
        self,
        program: ExportedProgram,
        arguments: Sequence[Any],
        float_tolerance: float,
        new_partitioner: Callable[[], Partitioner],
    ) -> None:
        self._program, self._module = program, flat_module(program)
        self._allowed = max(float_tolerance, _LEAST_ALLOWED)
        self.taps = list(_taps(self._module.graph))
        output = self._module.graph.output_node()
        self._outputs = pytree.tree_leaves(output.args[0])
        output.args = ((*self.taps, *self._outputs),)
        self._module.recompile()
        with failing_as("the model can't return its layers' inputs"):
            twin = export_like(program, self._module, arguments)
        self._pte = to_bytes(to_edge(twin, new_partitioner()))

    @torch.no_grad()
    def check(self, runner: StockProcess | Runner, arguments: list[Any]) -> LayerCheck:
        results = last_outputs(runner.run(self._pte, arguments), len(self.taps) + len(self._outputs))
        nodes = [*self.taps, *self._outputs]
        given = {node: to_torch(x) for node, x in zip(nodes, results, strict=True) if _is_tensor(node)}
        rounded = exact = self._from(given, arguments, rounds=True)
        if any(map(_dynamically_rounded, self._module.graph.nodes)):
            exact = self._from(given, arguments, rounds=False)
        for node in filter(given.__contains__, self._module.graph.nodes):
            error, allowed = self._error(node, given[node], rounded[node], exact[node])
            if not error <= allowed:
                culprit = self._culprit(node)
                problem = f"{module_of(culprit) or culprit.name} is off by {error:.2g} on the same inputs"
                return LayerCheck((), f"{problem}, where {allowed:.2g} is allowed", divergence_at(culprit))
        return LayerCheck(results[len(self.taps) :])

    def _from(self, given: dict[fx.Node, torch.Tensor], arguments: list[Any], rounds: bool) -> dict[fx.Node, Any]:
        """Each of the given tensors as eager computes it from those before it."""
        computed, sources = {}, {}

        class Forced(Run):
            def run_node(self, node: fx.Node) -> Any:
                result = super().run_node(node)
                if operator_of(node).startswith("quantize") and name_of(node) != _STATIC:
                    sources[node] = self.env[node.all_input_nodes[0]]
                if not rounds and _dynamically_rounded(node):
                    result = sources[node.all_input_nodes[0]]
                if node in given:
                    computed[node], result = result, given[node].clone()
                    return torch.empty_like(computed[node]).copy_(result)  # Later views need eager's layout.
                return result

        Forced(self._module, self._program).on(arguments)
        return computed

    def _error(
        self, node: fx.Node, given: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor
    ) -> tuple[float, float]:
        """As shares of the tensor's root mean square: the error, and what it may be."""
        if name_of(node) == _STATIC:
            step, zero_point = 1, arguments_of(node)["zero_point"]
        elif given.is_floating_point():
            step, zero_point = 0, 0
        else:
            return 0.0, 0.0  # A class may flip on a tie. The check of the outputs covers it.
        finite = rounded.isfinite()
        given, rounded, exact = (x[finite].double() - zero_point for x in (given, rounded, exact))
        size = max(float(rounded.norm()), 1e-30)
        error = min(float(((given - x).abs() - step).clamp(min=0).norm()) for x in (rounded, exact))
        return error / size, self._allowed + _DYNAMIC_SPREAD * float((rounded - exact).norm()) / size

    def _culprit(self, tap: fx.Node) -> fx.Node:
        """The only layer since the taps before this one, or else the last operator."""
        layers, pending = [], {tap}
        for node in reversed(self._module.graph.nodes):
            if node in pending and (node is tap or node not in self.taps):
                layers += [node] * operator_of(node).startswith(("linear", "conv"))
                pending.update(node.all_input_nodes)
        while (is_quantization(tap) or operator_of(tap) in CARRIERS) and tap.all_input_nodes[0].op == "call_function":
            tap = tap.all_input_nodes[0]
        return layers[0] if len(layers) == 1 else tap


def _is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), torch.Tensor)


def _dynamically_rounded(node: fx.Node) -> bool:
    if not operator_of(node).startswith("dequantize"):
        return False
    integers = node.all_input_nodes[0]
    return operator_of(integers).startswith("quantize") and name_of(integers) != _STATIC


def _taps(graph: fx.Graph) -> Iterator[fx.Node]:
    """Static integers, the inputs of dynamic layers, and the residual sums that carry errors past those."""
    varying = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if node.op == "call_function" and not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            is_float = _is_tensor(node) and value_of(node).is_floating_point()
            is_stream = operator_of(node) == "add" and len(node.users) > 1 and not any(map(is_quantization, node.users))
            is_read = any(operator_of(user).startswith("choose_qparams") for user in node.users)
            if name_of(node) == _STATIC or (is_float and (is_stream or is_read)):
                yield node
