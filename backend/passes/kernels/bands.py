"""Runs chains of layers over a large frame band by band, for the cache and for the peak of memory.

Each band computes anew the rows that it shares with its neighbours, so the cost model chooses the chains and the count.
"""

import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir import cuts, nodes
from xnnlower.backend.ir.cuts import Cut, Step
from xnnlower.backend.ir.graph import Node, in_order, substitute
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.sizes import count_varying, example, planned
from xnnlower.backend.passes.choose.work import LAST_CACHE
from xnnlower.backend.passes.rewriter import Readers
from xnnlower.serialization import memory
from xnnlower.serialization.graph import TRANSIENT_TABLE, WEIGHTED, Datatype, Op

Price = Callable[[Iterable[Node]], float]

_COUNTS = (2, 3, 4, 5, 8, 12, 16, 25, 40, 64)
_MOST_NODES = 12_000  # XNNPACK's planning takes time by their square.
_LEAST_GAIN = 0.95
# With no limit named, a peak beyond this is lowered as far as this share of the time allows.
_LARGE_PEAK, _TIME_FOR_MEMORY = 64e6, 1.03
_SHARES_OF_PEAK = (2, 4, 8, 16, 32)
_LARGE_TABLE = 2**18
_FEWEST_ROWS, _LONG_LAST_AXIS = 8, 2**12


def in_bands(outputs: Sequence[Node], price: Price, limit: float | None) -> list[Node]:
    """`limit` is for the bytes of the delegate's weights and activations together."""
    order = in_order(outputs)
    if limit is None and max(map(_size, order)) <= LAST_CACHE:
        return list(outputs)
    if limit is not None:
        limit -= sum(node.params.values.nbytes for node in order if node.op is Virtual.CONSTANT)
    fastest = _for_speed(outputs, price)
    if _peak(fastest) <= (_LARGE_PEAK if limit is None else limit):
        return fastest
    lean, peak = substitute(outputs, _without_kept_table), _peak(outputs)
    graphs = [fastest, substitute(fastest, _without_kept_table)]
    graphs += [_for_memory(each, peak / share) for each in (lean, outputs) for share in _SHARES_OF_PEAK]
    options = [(_peak(graph), price(in_order(graph)), graph) for graph in graphs]
    if limit is None:
        most_time = _TIME_FOR_MEMORY * price(order)
        options = [option for option in options if option[1] <= most_time] or options[:1]
        limit = 1.2 * min(peak for peak, _, _ in options)
    return min(options, key=lambda option: (max(option[0], limit), option[1]))[2]


def _size(node: Node) -> int:
    return 0 if node.is_constant else memory.value_bytes(tuple(map(planned, node.shape)), node.type.datatype)


def _uses(order: Iterable[Node]) -> list[memory.Use]:
    computed = (node for node in order if node.inputs)
    return [memory.Use(x, x.inputs, x, tuple(map(planned, x.shape)), x.type.datatype) for x in computed]


def _peak(outputs: Sequence[Node]) -> int:
    order = in_order(outputs)
    uses, ends = _uses(order), {*outputs, *(node for node in order if node.op is Virtual.INPUT)}
    return max(memory.pressures(uses, ends), default=0) + memory.kept_tables(uses) + sum(map(_size, ends))


def _without_kept_table(node: Node, original: Node) -> Node:
    can_drop = node.op in (Op.Conv2d, Op.DepthwiseConv2d, Op.StaticResizeBilinear2D)
    if not can_drop or count_varying(node.source.shape[1:]) or node.source.type.datatype is Datatype.QDINT8:
        return node
    is_large = memory.table_bytes(node, tuple(map(planned, node.shape))) > _LARGE_TABLE
    return node.but(flags=node.flags | TRANSIENT_TABLE) if is_large else node


@dataclasses.dataclass(frozen=True)
class _Chain:
    order: list[Node]  # Only its last node has readers outside it.
    axis: int

    @property
    def rows(self) -> int:
        return example(self.order[-1].shape[self.axis])

    def band(self, number: int, count: int) -> Node:
        last, steps = self.order[-1], dict[Node, Step]()
        # Strided layers and Winograd's tiles waste least where bands begin at a round row.
        unit = max(size for size in (1, 2, 4, 8) if size == 1 or self.rows >= 3 * size * count)
        start, stop = (min(-(-self.rows // unit) * each // count * unit, self.rows) for each in (number, number + 1))
        wanted: dict[Node, Cut | None] = {last: Cut(self.axis, start, stop)}
        for node in filter(wanted.__contains__, reversed(self.order)):
            if not (step := _step(node, wanted[node])):
                raise Unsupported("a band would need all of this node")
            steps[node] = step
            for source, read in step.reads:
                wanted[source] = cuts.hull(wanted.get(source, read), read)
        made = cuts.built(list(reversed(steps)), steps)[last]
        return nodes.narrow(made, self.axis, start - steps[last].cut.start, stop - start)

    def fresh(self, results: Sequence[Node]) -> list[Node]:
        return in_order(results, {source for node in self.order for source in node.inputs}.difference(self.order))

    def joined(self, count: int) -> Node:
        result = nodes.concatenate([self.band(number, count) for number in range(count)], self.axis)
        for node in self.fresh([result]):
            node.origins = node.origins or self.order[-1].origins
        return result

    def trials(self, room: int) -> Iterable[tuple[int, list[Node]]]:
        """Each count that there is room for, with the nodes of a band in the middle."""
        for count in _COUNTS:
            if count <= self.rows and count * len(self.order) <= room:
                with contextlib.suppress(Unsupported):
                    yield count, self.fresh([self.band(count // 2, count)])


def _step(node: Node, cut: Cut | None) -> Step | None:
    step = cut and cuts.step_of(node, cut)
    cuts_filter = step and node.op in WEIGHTED and step.reads[1][1]
    return None if cuts_filter else step


def _banded(outputs: Sequence[Node], hot: Collection[Node], count_for: Callable[[_Chain, int], int]) -> list[Node]:
    """Chains are made of `hot` nodes. `count_for` gets one and the number of nodes that it may become."""
    order, readers = in_order(outputs), Readers.in_graph(outputs)
    places = {node: place for place, node in enumerate(order)}
    room, taken, joined = _MOST_NODES - len(order), set[Node](), {}
    for last in reversed(order):
        if last not in hot or last in taken or last.type.datatype is Datatype.QDINT8:
            continue
        least = [_FEWEST_ROWS] * (last.rank - 1) + [_LONG_LAST_AXIS]
        axes = [axis for axis, size in enumerate(last.shape) if isinstance(size, int) and size >= least[axis]]
        chains = (_grown(last, axis, hot, readers, places) for axis in axes)
        chain = max(chains, key=lambda each: sum(map(_size, each.order)), default=None)
        if not chain or len(chain.order) < 2:
            continue
        taken.update(chain.order)
        share = max(room, 0) * len(chain.order) // sum(node in hot for node in order[: places[last] + 1])
        if (count := count_for(chain, share)) > 1:
            with contextlib.suppress(Unsupported):
                joined[last] = chain, chain.joined(count)
                room -= count * len(chain.order)

    new: dict[Node, Node] = {}

    def rewired(node: Node, original: Node) -> Node:
        return node.but(inputs=tuple(new.get(source, source) for source in node.inputs))

    for node in order:
        if node in joined:
            new[node] = substitute([joined[node][1]], rewired, new)[0]
        else:
            new[node] = rewired(node, node) if any(new[source] is not source for source in node.inputs) else node
    return [new[node] for node in outputs]


def _grown(last: Node, axis: int, hot: Collection[Node], readers: Readers, places: dict[Node, int]) -> _Chain:
    """All the hot nodes that lead only to the last one, and of which a band of it needs a band."""
    middle = example(last.shape[axis]) // 2
    wanted: dict[Node, Cut | None] = {last: Cut(axis, middle, middle + 1)}
    inside: dict[Node, None] = {}
    pending = [(-places[last], last)]
    while pending:
        _, node = heapq.heappop(pending)
        is_own = node is last or (node in hot and all(reader in inside for reader in readers.of(node)))
        if not is_own or not (step := _step(node, wanted[node])):
            continue
        # A dynamically quantized value cannot be sliced, so it is made in the band that reads it.
        if node.source.type.datatype is Datatype.QDINT8 and not (node.source in hot and readers.single(node.source)):
            continue
        inside[node] = None
        for source, read in step.reads:
            if source not in wanted:
                heapq.heappush(pending, (-places[source], source))
            wanted[source] = cuts.hull(wanted.get(source, read), read)
    return _Chain(list(reversed(inside)), axis)


def _with_whole_layers(order: Sequence[Node], hot: Iterable[Node]) -> set[Node]:
    """A chain must not end within the nodes of one operator, where many values are alive."""
    origins = {node.origins for node in hot}
    return {node for node in order if node.origins in origins and not node.is_constant}


def _for_speed(outputs: Sequence[Node], price: Price) -> list[Node]:
    def count_for(chain: _Chain, room: int) -> int:
        last = chain.order[-1]
        # Beyond five parts, a concatenation copies twice.
        join = price([nodes.concatenate([last, last], chain.axis)]) / 2
        costs = {count: count * price(band) + join * (1 + (count > 5)) for count, band in chain.trials(room)}
        costs[1] = _LEAST_GAIN * price(chain.order)
        count = min(costs, key=costs.__getitem__)
        with contextlib.suppress(Unsupported):  # The band in the middle need not be like the others.
            return count if count > 1 and price(chain.fresh([chain.joined(count)])) < costs[1] else 1
        return 1

    least = max(map(_size, in_order(outputs))) / 2
    while least > LAST_CACHE / 2:
        order = in_order(outputs)
        large = (node for node in order if any(_size(each) > least for each in (node, *node.inputs)))
        outputs, least = _banded(outputs, _with_whole_layers(order, large), count_for), least / 2
    return list(outputs)


def _for_memory(outputs: Sequence[Node], most: float) -> list[Node]:
    """Aims at a workspace of `most` bytes."""

    def count_for(chain: _Chain, room: int) -> int:
        count = 1
        for count, band in chain.trials(room):
            if max(memory.pressures(_uses(band), ())) <= most:
                return count
        return count

    order = in_order(outputs)
    uses = _uses(order)
    hot = itertools.compress(uses, (pressure > most for pressure in memory.pressures(uses, outputs)))
    return _banded(outputs, _with_whole_layers(order, (use.node for use in hot)), count_for)
