"""Cuts the delegates of a large model between its layers, so that loading needs little more memory than its weights.

The runtime reads all of a delegate's constants before it packs any, and frees them afterwards. So the peak is all the
packed weights and one delegate's raw ones: twice the weights for one delegate, and a sixth more than them for six.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import fx

from xnnlower.backend.ir.sizes import example, shape_of
from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.calls import is_item, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants
from xnnlower.partitioner.grouping import Assignment

LARGE_MODEL = 160_000_000  # Bytes of weights.
_LARGEST_SHARE = 1 / 6
# A cut where two nodes might have fused costs as much as passing this many times the bytes.
_LOST_FUSION = 8
_BYTES_PER_CALL = 4096  # What one more delegate costs, so that no cut is free.


def cut(nodes: Sequence[fx.Node], assignment: Assignment, constants: Constants) -> Assignment:
    """`assignment` holds no constants yet. It comes back as it is for a model that is not large."""
    if sum(_bytes(node) for node in nodes if node.op == "placeholder" and node in constants) < LARGE_MODEL:
        return assignment
    delegates = [
        list(members)
        for _, members in itertools.groupby(
            sorted((n for n in nodes if n in assignment), key=assignment.__getitem__), assignment.__getitem__
        )
    ]
    weights = [_weight_bytes(members, constants) for members in delegates]
    total = sum(map(sum, weights))
    parts = (
        members[start:end]
        for members, sizes in zip(delegates, weights, strict=True)
        for start, end in itertools.pairwise(_cheapest_cuts(sizes, _costs(members, constants), total * _LARGEST_SHARE))
    )
    return {node: number for number, part in enumerate(parts) for node in part}


def _weight_bytes(members: Sequence[fx.Node], constants: Constants) -> list[int]:
    """For each node, the stored tensors that it is the first to need."""
    seen: set[fx.Node] = set()
    sizes = []
    for node in members:
        pending, size = [node], 0
        while pending:
            for source in pending.pop().all_input_nodes:
                if source in constants and source not in seen:
                    seen.add(source)
                    pending.append(source)
                    size += _bytes(source) if source.op == "placeholder" else 0
        sizes.append(size)
    return sizes


def _costs(members: Sequence[fx.Node], constants: Constants) -> list[float]:
    """Of a cut before each node, in bytes that cross it."""
    position = {node: index for index, node in enumerate(members)}
    changes, barriers = [0] * (len(members) + 1), [0] * (len(members) + 1)
    for value in {*members, *(source for node in members for source in node.all_input_nodes)}:
        uses = [position[node] for node in (value, *value.users) if node in position]
        is_computed = value in position or (value in constants and value.op != "placeholder")
        if is_computed and min(uses) < max(uses):
            cost = _cost_of_crossing(value, constants)
            table, amount = (barriers, 1) if cost is None else (changes, cost)
            table[min(uses) + 1] += amount
            table[max(uses) + 1] -= amount
    pairs = zip(itertools.accumulate(changes), itertools.accumulate(barriers), strict=True)
    return [math.inf if barred else crossing + _BYTES_PER_CALL for crossing, barred in pairs]


def _cost_of_crossing(value: fx.Node, constants: Constants) -> int | None:
    """None if its readers need it in their own delegate."""
    tensor, feeds_layers = value_of(value), [has_trait(user, Trait.WEIGHTED) for user in value.users]
    if not isinstance(tensor, torch.Tensor):
        return None
    producer = value.all_input_nodes[0] if is_item(value) else value
    if has_trait(producer, Trait.QUANTIZATION):
        # Only integers with a fixed scale mean the same on the other side.
        is_fixed = sum(source not in constants for source in producer.all_input_nodes) == 1
        return _bytes(value) if is_fixed and not is_item(value) and not tensor.is_floating_point() else None
    if value in constants:
        return _bytes(value) if tensor.is_floating_point() and not any(feeds_layers) else None
    return _bytes(value) * (1 if len(feeds_layers) > 1 or all(feeds_layers) else _LOST_FUSION)


def _cheapest_cuts(sizes: Sequence[int], costs: Sequence[float], most: float) -> list[int]:
    """Positions from 0 to the end. A part exceeds `most` bytes of weights only where it can't be cut."""
    before = [0, *itertools.accumulate(sizes)]
    # Between two nodes that bring weights, only the cheapest place matters.
    stretches = itertools.groupby(range(1, len(sizes)), before.__getitem__)
    inner = (min(places, key=costs.__getitem__) for _, places in stretches)
    places = [0, *(place for place in inner if costs[place] < math.inf), len(sizes)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}
    for index, end in enumerate(places[1:], 1):
        excess, cost, path = min(
            (best[start][0] + max(before[end] - before[start] - most, 0), best[start][1], best[start][2])
            for start in places[:index]
        )
        best[end] = excess, cost + costs[end], [*path, end]
    return best[len(sizes)][2]


def _bytes(node: fx.Node) -> int:
    return sum(math.prod(map(example, shape_of(tensor))) * tensor.element_size() for tensor in tensors_of(node))
