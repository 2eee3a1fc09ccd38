"""Takes channel shuffles out of a graph.

Each linear fetches its channels from the nodes that made them, in the order in which they lie there, and has its filter
reordered to match.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from xnnlower.backend.builder.movement import runs_of
from xnnlower.backend.facts import Need
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import FLOAT
from xnnlower.backend.ir.layers import bias_of, filter_of, with_filter, with_weights
from xnnlower.backend.ir.sizes import count_varying, example_shape, product
from xnnlower.serialization.graph import CONCATENATIONS, Op

# Copying shorter stretches than this, on average, costs more than the transposes do.
_SHORTEST_RUN = 8
_MOST_CHANNELS = 2**13


class _Route(NamedTuple):
    """Where each element of a pixel comes from."""

    places: torch.Tensor  # A maker's number * _MOST_CHANNELS + its channel, in the shape of the node's last axes.
    transposes: frozenset[Node] = frozenset()


def without_shuffles(outputs: Sequence[Node]) -> list[Node]:
    """The graph as it is, if some other reader would still need one of the shuffles."""
    router = _Router()
    for node in in_order(outputs):
        router.visit(node)
    results = [router.new[node] for node in outputs]
    bypassed = {router.new[node] for node in router.bypassed}
    return results if bypassed and bypassed.isdisjoint(in_order(results)) else list(outputs)


class _Router:
    def __init__(self) -> None:
        self.new: dict[Node, Node] = {}
        self.bypassed: set[Node] = set()
        self._routes: dict[Node, _Route | None] = {}
        self._makers: list[Node] = []

    def visit(self, node: Node) -> None:
        self.new[node] = new = node.but(inputs=tuple(self.new[source] for source in node.inputs))
        routes = [route for source in node.inputs if (route := self._routes[source])]
        is_layer = node.op in (Op.FullyConnected, Op.DepthwiseConv2d) and _may_reorder(node)
        if is_layer and (route := self._routes[node.source]) and (fetched := self._fetched(route, node)):
            self.bypassed |= route.transposes
            order = route.places.argsort()
            filter = filter_of(node).moved(lambda values: values[..., order])
            if node.op is Op.DepthwiseConv2d:
                # Its results come in the new order too, which the next linear takes in.
                bias = bias_of(node)
                layer = new.reading(nodes.reshape(fetched, node.source.shape))
                made = self._made_by(with_weights(layer, filter, None if bias is None else bias[order]))
                self._routes[node] = made and _Route(made.places[order.argsort()], route.transposes)
                return
            layer = new.reading(fetched, shape=(*fetched.shape[:-1], node.shape[-1]))
            self.new[node] = new = nodes.reshape(with_filter(layer, filter), node.shape)
        moved = _moved(node, routes) if routes and len(routes) == len(node.inputs) else None
        self._routes[node] = moved or self._made_by(new)

    def _made_by(self, node: Node) -> _Route | None:
        channels = node.shape[-1] if node.rank else None
        if node.is_constant or node.type != FLOAT or count_varying(node.shape) > 1:
            return None
        if not isinstance(channels, int) or not 1 < channels < _MOST_CHANNELS:
            return None
        self._makers.append(node)
        return _Route(torch.arange(channels) + (len(self._makers) - 1) * _MOST_CHANNELS)

    def _fetched(self, route: _Route, layer: Node) -> Node | None:
        if not route.transposes or route.places.dim() != 1:
            return None
        runs = runs_of(sorted(route.places.tolist()))
        if len(runs) * _SHORTEST_RUN > len(route.places):
            return None
        starts = [divmod(run.start, _MOST_CHANNELS) for run in runs]
        pixels, parts = self._makers[starts[0][0]].shape[:-1], []
        for (number, start), run in zip(starts, runs, strict=True):
            maker = self._makers[number]
            parts.append(nodes.reshape(nodes.narrow(maker, maker.rank - 1, start, len(run)), (*pixels, len(run))))
        joined = nodes.concatenate(parts, len(pixels))
        for fresh in in_order([joined], set(self._makers)):
            fresh.origins = layer.origins
        return joined


def _may_reorder(layer: Node) -> bool:
    filter = filter_of(layer)
    keeps_channels = layer.op is Op.FullyConnected or layer.shape[-1] == layer.source.shape[-1]
    return keeps_channels and filter.scales is None and not (filter.shared or layer.needs & Need.EXACT)


def _moved(node: Node, routes: Sequence[_Route]) -> _Route | None:
    """If the node only moves elements within each pixel."""
    places, transposes = routes[0].places, frozenset[Node]().union(*(route.transposes for route in routes))
    outer = node.source.rank - places.dim()
    if count_varying(node.shape) > 1:
        return None
    if node.op is Op.StaticReshape:
        tails = (node.shape[axis:] for axis in reversed(range(node.rank)))
        tail = next((tail for tail in tails if product(tail) == places.numel()), None)
        return _Route(places.reshape(example_shape(tail)), transposes) if tail else None
    if node.op is Op.StaticTranspose and node.params.perm[:outer] == tuple(range(outer)):
        return _Route(places.permute([axis - outer for axis in node.params.perm[outer:]]), transposes | {node})
    if node.op is Op.StaticSlice and node.count and node.shape[:outer] == node.source.shape[:outer]:
        cuts = zip(node.params.offsets[outer:], example_shape(node.shape[outer:]), strict=True)
        return _Route(places[tuple(slice(start, start + size) for start, size in cuts)], transposes)
    if node.op in CONCATENATIONS and node.params.axis >= outer and len({x.places.dim() for x in routes}) == 1:
        return _Route(torch.cat([route.places for route in routes], node.params.axis - outer), transposes)
    return None
