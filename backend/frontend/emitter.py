"""Runs the visitors over the nodes of one delegate.

No constant is read here, so the partitioner's trial on fake weights goes exactly as the real lowering will.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import NeedsStaticSize, Unsupported
from xnnlower.backend.facts import Need, facts_of
from xnnlower.backend.frontend import boundary
from xnnlower.backend.frontend.measures import Measures
from xnnlower.backend.frontend.rounding import computes_in_half, is_rounded
from xnnlower.backend.frontend.visiting import visit
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import FLOAT, HALF, Virtual
from xnnlower.backend.ir.sizes import Varying, example_shape, shape_of
from xnnlower.backend.ir.weights import LARGE, Weights
from xnnlower.backend.operators.arguments import Result
from xnnlower.backend.operators.casts import cast
from xnnlower.backend.operators.registry import Call, Trait, config_of, has_trait
from xnnlower.backend.reading.calls import is_item, item_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.serialization.graph import WEIGHTED

_STRUCTURAL = Trait.MOVES | Trait.QUANTIZATION


class Emitter:
    def __init__(self, constants: Constants, inputs: Sequence[fx.Node]) -> None:
        """`inputs` is the delegate's argument list."""
        self._constants = constants
        self._values: dict[fx.Node, Any] = {}
        self._labelled: set[Node] = set()
        self._measures = Measures()
        self._stored_elements: dict[fx.Node, int] = {}
        self.inputs: list[Node] = []
        for position, node in enumerate(inputs):
            self.add_input(node, position)

    def add_input(self, node: fx.Node, position: int) -> None:
        if not isinstance(value_of(node), torch.Tensor):
            return
        try:
            tensor = self._values[node] = boundary.input_tensor(node, position)
        except Unsupported as error:
            # Only an operator that reads the input is refused for it.
            self._values[node] = error
        else:
            self.inputs.append(in_order([tensor.node])[0])
            self._label([tensor.node], node)

    def emit(self, node: fx.Node) -> None:
        if not tensors_of(node):
            return
        if is_item(node):
            parent, index = item_of(node)
            results = self._values.get(parent, [])
            if isinstance(results, list) and index < len(results):
                self._values[node] = results[index]
        elif node in self._constants:
            self._emit_constant(node)
        else:
            with self._naming_dynamic_axes(node):
                self._visit(node)

    def output(self, node: fx.Node) -> Node:
        with self._naming_dynamic_axes(node):
            result = boundary.output_node(node, self._value(node))
            if not self.inputs:
                raise Unsupported("it reads no tensor that can enter a delegate")
            self._label([result], node)
            return result

    def _emit_constant(self, node: fx.Node) -> None:
        """Most constants are left to torch. Visitors keep broadcasts small and weights quantized."""
        config, results = config_of(node), tensors_of(node)
        count = sum(result.numel() for result in results)
        stored = sum(self._stored_elements.get(source) or _elements(source) for source in node.all_input_nodes)
        if config is None or not results[0].is_floating_point() or results[0].dtype == torch.float64:
            return
        grows = bool(config.traits & Trait.BROADCASTS) and count > max(LARGE, 4 * stored)
        is_structural = config.traits & _STRUCTURAL and not config.constraints
        if (grows or is_structural or config.takes_constants(Call(node, self._constants))) and count:
            with contextlib.suppress(Unsupported):
                self._visit(node)
                self._stored_elements[node] = max(stored, 1)

    def _visit(self, node: fx.Node) -> None:
        expected = [Result(shape_of(value), value.dtype) for value in tensors_of(node)]
        results = visit(node, self._value)
        if is_rounded(node):
            pairs = zip(results, expected, strict=False)
            results = [x if x.is_constant or not dtype.is_floating_point else cast(x, dtype) for x, (_, dtype) in pairs]
        tensors = [tensor for tensor in results if isinstance(tensor, Tensor)]
        for tensor, (shape, _) in zip(tensors, expected, strict=False):
            if tensor.shape != shape and example_shape(tensor.shape) == example_shape(shape):
                raise NeedsStaticSize("its result's size does not follow from XNNPACK's nodes at every size")
            assert tensor.shape == shape, f"the visitor made {tensor.shape}, not {shape}"
        fresh = self._label([tensor.node for tensor in tensors], node, computes_in_half(node, self._constants))
        if nodes.shrinks_to_nothing(fresh, (shape_of(x) for y in (node, *node.all_input_nodes) for x in tensors_of(y))):
            raise NeedsStaticSize("a step of it would be empty at the smallest sizes")
        for piece in (piece for tensor in tensors for piece in tensor.pieces if not piece.place):
            if isinstance(piece.size, Varying):
                self._measures.zeros(piece.size)
        self._values[node] = results[0] if isinstance(value_of(node), torch.Tensor) else results

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            if node not in self._constants:
                raise Unsupported("it reads a result that XNNPACK does not compute")
            if 0 in value_of(node).shape:
                raise Unsupported("a tensor is empty")
            read = functools.partial(self._weights, node)
            self._values[node] = Tensor.of(nodes.unread(shape_of(value_of(node)), read))
        value = self._values[node]
        if isinstance(value, Unsupported):
            raise value
        return value

    def _weights(self, node: fx.Node) -> Weights:
        return Weights(self._constants.value(node), None, self._constants.external_tag(node))

    def _label(self, results: Sequence[Node], origin: fx.Node, in_half: bool = False) -> list[Node]:
        """Mark the nodes that a visitor has just made, and resolve their dynamic zeros."""
        fresh = in_order(results, self._labelled)
        for node in fresh:
            node.inputs = tuple(self._measures.zeros(x.shape[0]) if x.op is Virtual.ZEROS else x for x in node.inputs)
            if node.op is not Virtual.ZEROS:
                # A bias that does not join its layer must be added before the sum is rounded.
                is_half = in_half and (node.op in WEIGHTED or not has_trait(origin, Trait.WEIGHTED))
                node.origins, node.precision = (origin,), HALF if is_half else FLOAT
                # The other needs are worked out node by node, once the weights can be read.
                node.needs = facts_of(origin).needs & Need.EXACT
                self._measures.take_in(node)
        self._labelled.update(node for node in fresh if node.op is not Virtual.ZEROS)
        return fresh

    @contextlib.contextmanager
    def _naming_dynamic_axes(self, node: fx.Node) -> Iterator[None]:
        try:
            yield
        except NeedsStaticSize as error:
            raise Unsupported(f"{error.reason} ({_dynamic_axes(node)})", error.advice) from error


def _elements(node: fx.Node) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors_of(node))


def _dynamic_axes(node: fx.Node) -> str:
    for holder, role in [*((source, "an input") for source in node.all_input_nodes), (node, "the result")]:
        for tensor in tensors_of(holder):
            axes = [f"axis {axis}" for axis, size in enumerate(shape_of(tensor)) if isinstance(size, Varying)]
            if axes:
                return f"dynamic in {role}: {', '.join(axes)}"
    return "a size of another tensor"
