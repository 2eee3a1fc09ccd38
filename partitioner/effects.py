"""What one operator does to values: the ranges of its results, and what it asks of its operands.

Both follow from the nodes that its visitor emits. Where that emits none, they follow from its traits, and without
those they are the cautious ones.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xnnlower.backend.analysis.needs import FOR_A_DIVISOR, FOR_A_STEP, FOR_AN_ORDER, needs_of
from xnnlower.backend.analysis.ranges import Ranges
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.facts import ANYTHING, Need, Range, facts_of
from xnnlower.backend.frontend.checks import check_arguments
from xnnlower.backend.frontend.visiting import visit
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import largest, shape_of
from xnnlower.backend.operators.outside import traits_of
from xnnlower.backend.operators.registry import INTEGRAL, PICKS, Call, Trait, config_of
from xnnlower.backend.reading.calls import arguments_of, is_float, target_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

_STAYS_FINITE = Trait.TAME | Trait.WEIGHTED | Trait.NOISY | Trait.CLAMPS | Trait.QUANTIZATION
_PICKED_FROM = ("x", "other", "src", "tensors", "weight", "value", "fill_value")


class Effect:
    def __init__(self, node: fx.Node, constants: Constants) -> None:
        self.traits = traits_of(node)
        self._call, self._config = Call(node, constants), config_of(node)
        self._operands = [source for source in node.all_input_nodes if tensors_of(source)]
        self._stand_ins = {source: self._stand_in(source) for source in self._operands}
        self._ranges = Ranges()
        self._emitted = self._sketch()

    @property
    def is_exact(self) -> bool:
        stated = self.traits & (Trait.EXACT | INTEGRAL)
        return bool(stated or (self._config and self._config.exact_if(self._call)))

    def ranges(self) -> list[Range]:
        """Of each result."""
        count = len(tensors_of(self._call.node))
        if self.traits & PICKS:
            values = [self._picked()] * count
            return [*values[1:], self._indices()] if self.traits & Trait.INDEX_RESULT else values
        operands = [facts_of(source).range for source in self._operands]
        if self._config and self._config.rises_as:
            return [Range.of(self._config.rises_as(torch.tensor(operands[0][:2])))._replace(may_be_nan=operands[0][2])]
        given = self._call.arguments.values() if target_of(self._call.node) else ()
        is_sound = all(x.is_finite for x in operands) and all(math.isfinite(x) for x in given if isinstance(x, float))
        stated = Range() if is_sound and self.traits & _STAYS_FINITE else ANYTHING
        derived = [self._ranges[result] for result in self._emitted]
        return [*(x if x.is_finite or stated == ANYTHING else stated for x in derived), *[stated] * count][:count]

    def asks(self, wanted: Need) -> dict[fx.Node, Need]:
        """Of each operand that is computed in floats, or quantized from them."""
        node = self._call.node
        if self.traits & Trait.QUANTIZATION:
            return dict.fromkeys(self._operands, wanted & Need.ZEROS)
        own, floats = FOR_A_STEP if self.traits & Trait.STEP else Need.NONE, list(filter(is_float, self._operands))
        if self._emitted:
            needs = needs_of(((result, wanted) for result in self._emitted), self._ranges)
            return {source: needs[self._stand_ins[source]] | own for source in floats}
        if self.traits & Trait.INDEX_RESULT:
            gives_indices = not is_float(node) or any(user.users and not is_float(user) for user in node.users)
            own |= FOR_AN_ORDER if gives_indices else Need.NONE
        elif self.traits & Trait.NOISY:
            own |= Need.ZEROS
        elif not self.traits & (PICKS | _STAYS_FINITE):
            gives_integers = target_of(node) and not all(
                x.is_floating_point() or x.is_complex() for x in tensors_of(node)
            )
            own |= FOR_A_STEP if gives_integers else FOR_A_DIVISOR
        return dict.fromkeys(floats, (wanted if self.traits & Trait.MOVES else wanted & ~Need.SIGN) | own)

    def _stand_in(self, source: fx.Node) -> Node:
        kind = Virtual.UNREAD if source in self._call.constants else Virtual.INPUT
        return Node(kind, (), (), origins=(source,))

    def _sketch(self) -> list[Node]:
        """The nodes of the results, with floats of the right shapes for operands."""
        node = self._call.node
        tensors = [tensor for each in (node, *self._operands) for tensor in tensors_of(each)]
        if self._config is None or self.traits & (PICKS | Trait.QUANTIZATION) or any(x.is_complex() for x in tensors):
            return []
        # The types are not checked yet, so a visitor may fail in any way. A real fault shows in the trial.
        with contextlib.suppress(Exception):
            check_arguments(self._call, self._config)
            for source, stand_in in self._stand_ins.items():
                stand_in.shape = shape_of(value_of(source))
            return [result.node for result in visit(node, lambda source: Tensor.of(self._stand_ins[source]))]
        return []

    def _picked(self) -> Range:
        arguments, ignored = self._call.arguments, self._config.ignored if self._config else ()
        picked = pytree.tree_leaves([arguments.get(name) for name in _PICKED_FROM if name not in ignored])
        ranges = [self._range_of(each) for each in picked if each is not None]
        return Range.hull(*ranges) if ranges else Range()

    def _range_of(self, given: Any) -> Range:
        if not isinstance(given, fx.Node):
            return Range.of(torch.tensor(given, dtype=torch.float64)) if isinstance(given, int | float) else Range()
        known = facts_of(given).range
        is_unread_mask = known == Range() and given in self._call.constants and "condition" in self._call.arguments
        return ANYTHING if is_unread_mask else known

    def _indices(self) -> Range:
        given = arguments_of(self._call.node)
        pooled = given.get("kernel_size") or given.get("output_size") or ()
        dim = given.get("dim")
        try:
            sizes: Sequence[int] = list(map(largest, shape_of(value_of(given["x"])))) or [1]
        except Unsupported:
            return Range()
        return Range(0, (math.prod(sizes[-len(pooled) :]) if dim is None else sizes[dim]) - 1)
