"""Learns what only the whole program shows, and leaves it on each node as its Facts.

Ranges flow forward, and needs back. A need for exactness costs an operator its place in the delegate if it is not
exact, and its operands could be. What has passed learned weights or a norm cannot: there no two kernels agree in the
last bit.
"""

import collections
from collections.abc import Sequence

import torch
from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.facts import ANYTHING, FACTS, Facts, Need, Range, facts_of
from xnnlower.backend.operators.registry import INTEGRAL, Trait, config_of, has_trait
from xnnlower.backend.reading.bodies import all_nodes, bodies_of
from xnnlower.backend.reading.calls import (
    arguments_of,
    is_float,
    is_item,
    is_within,
    item_of,
    module_of,
    name_of,
    operator_of,
    tensors_of,
    value_of,
)
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner.effects import Effect

_LARGEST_WHOLE = 2**24 - 1  # A delegate holds integers as float32.
_MOST_READ = 2**16
_BLURS = Trait.NOISY | Trait.QUANTIZATION
_LOOPS = (torch.ops.higher_order.scan, torch.ops.higher_order.while_loop)


def study(module: fx.GraphModule, constants: Constants, float32_modules: Sequence[str]) -> dict[fx.Node, Unsupported]:
    """Returns the nodes that the facts rule out."""
    learner = _Learner(constants, float32_modules)
    # A model that looks for NaN expects some, also in its inputs.
    learner.forward(module.graph, ANYTHING if any(map(_tests_for_nan, all_nodes(module))) else Range())
    learner.backward(module.graph, Need.NONE, module.graph.output_node())
    return learner.declined


class _Learner:
    def __init__(self, constants: Constants, float32_modules: Sequence[str]) -> None:
        self.declined: dict[fx.Node, Unsupported] = {}
        self._constants, self._float32_modules = constants, float32_modules
        self._effects: dict[fx.Node, Effect] = {}
        self._results: dict[fx.Node, list[Range]] = {}
        self._noisy: set[fx.Node] = set()
        self._formulas: set[fx.Node] = set()  # Constants that come from no stored tensor, as a Fourier matrix does.

    def forward(self, graph: fx.Graph, inputs: Range) -> None:
        for node in graph.nodes:
            node.meta[FACTS] = Facts()
            if not tensors_of(node):
                continue
            values = self._of_constant(node) if node in self._constants else self._computed(node, inputs)
            dtype = tensors_of(node)[0].dtype
            whole = _is_whole(node, values) and node not in self._constants
            # A product with a formula is a transform, and no learned layer.
            is_transform = has_trait(node, Trait.WEIGHTED) and not self._formulas.isdisjoint(node.all_input_nodes)
            is_named = is_within(module_of(node), self._float32_modules)
            is_kept = is_transform or is_named or has_trait(node, Trait.ACCUMULATES)
            node.meta[FACTS] = Facts(_as_stored(values, dtype), Need.NONE, is_kept, whole)

    def backward(self, graph: fx.Graph, results: Need, caller: fx.Node) -> Need:
        """Returns what the graph asks of its inputs."""
        needs: dict[fx.Node, Need] = collections.defaultdict(lambda: Need.NONE)
        needs |= dict.fromkeys(filter(is_float, graph.output_node().all_input_nodes), results)
        steps = dict.fromkeys(needs, caller)  # The reader that would magnify a node's last bit.
        of_inputs = Need.NONE
        for node in reversed(graph.nodes):
            wanted, step = needs[node], steps.get(node, node)
            if node in self._effects:
                wanted, asked = self._asked(node, wanted, step)
            else:
                asked = dict.fromkeys(node.all_input_nodes if is_item(node) else (), wanted)
            for source, need in asked.items():
                if need & ~needs[source] & (Need.BITS | Need.SIGN):
                    steps[source] = step
                needs[source] |= need
            of_inputs |= wanted if node.op == "placeholder" else Need.NONE
            facts = facts_of(node)
            node.meta[FACTS] = facts._replace(needs=wanted | Need.BITS if facts.whole else wanted)
        return of_inputs

    def _of_constant(self, node: fx.Node) -> Range:
        sources, value = node.all_input_nodes, value_of(node)
        is_parameter = self._constants.is_parameter(node)
        is_number = all(tensor.dim() == 0 for tensor in tensors_of(node))  # ExecuTorch stores those as tensors.
        if (node.op == "call_function" or is_number) and not is_parameter and self._formulas.issuperset(sources):
            self._formulas.add(node)
        is_approximate = config_of(node) and is_float(node) and not has_trait(node, Trait.EXACT | INTEGRAL)
        if is_parameter or (is_approximate and node in self._formulas) or not self._noisy.isdisjoint(sources):
            self._noisy.add(node)
        is_small = isinstance(value, torch.Tensor) and not value.is_complex() and 0 < value.numel() <= _MOST_READ
        is_operand = any(user not in self._constants for user in node.users)
        if is_small and is_operand and self._constants.is_readable(node):
            return Range.of(self._constants.value(node).double())
        return Range()

    def _computed(self, node: fx.Node, inputs: Range) -> Range:
        if node.op != "call_function":
            return inputs if is_float(node) else Range()
        if is_item(node):
            parent, index = item_of(node)
            self._noisy.update([node] * (parent in self._noisy and is_float(node)))
            return self._results[parent][min(index, len(self._results[parent]) - 1)]
        effect = self._effects[node] = Effect(node, self._constants)
        if bodies := bodies_of(node):
            self._results[node] = [self._of_bodies(node, bodies, inputs)]
            return self._results[node][0]
        noisy = [source for source in node.all_input_nodes if source in self._noisy]
        is_learned = effect.traits & Trait.WEIGHTED and any(source in self._constants for source in noisy)
        inherits = any(x not in self._constants for x in noisy) and not effect.traits & (Trait.FRESH | Trait.STEP)
        if is_float(node) and (effect.traits & _BLURS or is_learned or inherits):
            self._noisy.add(node)
        self._results[node] = effect.ranges()
        return self._results[node][0]

    def _of_bodies(self, flow: fx.Node, bodies: Sequence[fx.GraphModule], inputs: Range) -> Range:
        """If a body keeps finite operands finite, so does a loop over it."""
        is_sound = inputs.is_finite and all(facts_of(x).range.is_finite for x in flow.all_input_nodes)
        for body in bodies:
            self.forward(body.graph, inputs if is_sound else ANYTHING)
        if is_sound and all(facts_of(x).range.is_finite for b in bodies for x in b.graph.output_node().all_input_nodes):
            return Range()
        for body in bodies if is_sound and flow.target in _LOOPS else ():
            self.forward(body.graph, ANYTHING)
        return ANYTHING

    def _asked(self, node: fx.Node, wanted: Need, step: fx.Node) -> tuple[Need, dict[fx.Node, Need]]:
        """The node's own need, and its operands'."""
        effect = self._effects[node]
        if bodies := bodies_of(node):
            need = Need.NONE
            for body in bodies * (2 if node.target in _LOOPS else 1):  # A loop's results become its operands.
                need |= self.backward(body.graph, wanted | need if node.target in _LOOPS else wanted, step)
            return wanted, dict.fromkeys(filter(is_float, node.all_input_nodes), need)
        asked, is_noisy = effect.asks(wanted), node in self._noisy
        is_approximated = config_of(node) and wanted & Need.EXACT and not effect.is_exact
        if is_approximated and Need.BITS in wanted and not (is_noisy or effect.traits & _BLURS):
            self.declined[node] = Unsupported(
                f"XNNPACK approximates it, and {name_of(step)} would magnify an error in the last bit",
                "Nothing, unless it is slow: it runs outside so that the result is eager's.",
            )
        elif is_approximated or effect.traits & _BLURS:
            return wanted & ~Need.EXACT, _inexact(asked)
        for need in asked.values():
            wanted |= need & Need.EXACT  # A step must not round what it reads either.
        return wanted, _inexact(asked) if is_noisy and effect.traits & Trait.WEIGHTED else asked


def _inexact(needs: dict[fx.Node, Need]) -> dict[fx.Node, Need]:
    return {node: need & ~Need.EXACT for node, need in needs.items()}


def _tests_for_nan(node: fx.Node) -> bool:
    name = operator_of(node)
    compares_itself = name in ("eq", "ne") and arguments_of(node)["x"] is arguments_of(node)["other"]
    return compares_itself or name in ("isnan", "isinf")


def _is_whole(node: fx.Node, values: Range) -> bool:
    """Whether its integers are exact in float32 and never wrap around, if its operands are read as such."""
    dtype = tensors_of(node)[0].dtype
    if dtype not in (torch.uint8, torch.int8, torch.int32, torch.int64) or not has_trait(node, INTEGRAL):
        return False
    # Beside a tensor of bytes, eager first wraps a scalar tensor of a wider type around.
    is_mixed = any(x.dtype not in (dtype, torch.bool) for source in node.all_input_nodes for x in tensors_of(source))
    is_narrowed = is_mixed and operator_of(node) in ("minimum", "maximum", "clamp")
    return _holds(dtype, values) and values.peak <= _LARGEST_WHOLE and not is_narrowed


def _holds(dtype: torch.dtype, values: Range) -> bool:
    return torch.iinfo(dtype).min <= values.low and values.high <= torch.iinfo(dtype).max and not values.may_be_nan


def _as_stored(values: Range, dtype: torch.dtype) -> Range:
    if dtype.is_floating_point or dtype.is_complex:
        return values.rounded(dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32)
    if dtype == torch.bool:
        return Range(0, 1)
    limits = torch.iinfo(dtype)
    return values if _holds(dtype, values) else Range(limits.min, limits.max) if dtype.itemsize == 1 else Range()
