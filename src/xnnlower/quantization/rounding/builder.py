"""Puts the forms of layers, and the rounding of tensors, into a graph."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from xnnlower.quantization.graph.parts import Part
from xnnlower.quantization.graph.stored import add_buffer, call_like, copy_of, drop_unused_tensors
from xnnlower.quantization.graph.tidying import set_operands
from xnnlower.quantization.measuring.grids import Grid
from xnnlower.quantization.rounding import operators
from xnnlower.quantization.rounding.forms import Form, Step


class Builder:
    """Edits a copy of the float module, which shares its tensors. Nodes are given as the original's."""

    def __init__(self, module: fx.GraphModule, in_place: bool = False) -> None:
        self._copies = {node: node for node in module.graph.nodes if in_place}
        self.module = module if in_place else copy_of(module, self._copies)
        self.weights: dict[fx.Node, Step] = {}
        self._names: dict[int, str] = {}

    def replace(self, part: Part, form: Form) -> None:
        for original in part.nodes:
            node, graph = self._copies[original], self.module.graph
            with graph.inserting_before(node):
                is_lookup = node.target is torch.ops.aten.embedding.default
                x = node.args[is_lookup]
                for step in form.before:
                    x = self._call(node, step, x)
                if is_lookup:
                    self._redirect(original, self._call(node, form.weight, x))
                else:
                    weight = self._call(node, form.weight)
                    set_operands(node, x, weight, self._stored(node, form.biases.get(original)))
                    self.weights[weight] = form.weight
            with graph.inserting_before(node.next):
                for step in form.after:
                    self._redirect(original, self._call(node, step, self._copies[original]))

    def round(self, original: fx.Node, grid: Grid, readers: Collection[fx.Node] | None) -> None:
        """For these readers, or for all."""
        tensor, graph = self._copies[original], self.module.graph
        users = list(tensor.users) if readers is None else [self._copies[x] for x in original.users if x in readers]
        with graph.inserting_before(min(users, default=graph.output_node())):
            integers = self._call(tensor, (operators.to_integers, *grid), tensor)
        for user in users:
            # The stock partitioner wants a dequantize for each reader.
            with graph.inserting_before(user):
                user.replace_input_with(tensor, self._call(user, (operators.from_integers, *grid), integers))

    def finish(self) -> None:
        self.module.graph.eliminate_dead_code()
        drop_unused_tensors(self.module)
        self.module.recompile()

    def _redirect(self, original: fx.Node, replacement: fx.Node) -> None:
        self._copies[original].replace_all_uses_with(replacement, lambda user: user is not replacement)
        self._copies[original], replacement.meta["val"] = replacement, original.meta.get("val")

    def _call(self, owner: fx.Node, step: Step, *sources: Any) -> fx.Node:
        function, *arguments = step
        return call_like(owner, function, *sources, *(self._stored(owner, each) for each in arguments))

    def _stored(self, owner: fx.Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return add_buffer(self.module, self._names.setdefault(id(value), f"{owner.name}_{len(self._names)}q"), value)
