"""LSTMs, GRUs and plain RNNs of a dynamic length, as a `scan` whose body is one delegate.

The inputs' products are taken for all steps ahead of the loop, and both directions share one loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.nn.functional import linear

from xnnlower.backend.ir.sizes import planned, size_of
from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, value_of
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.loops import scan, unrolled

# From the products of the input and of the last result, and the state, to the next state. The result comes first.
Cell = Callable[..., list[Tensor]]


def _lstm(given: Tensor, fed_back: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    admit, retain, news, reveal = (given + fed_back).chunk(4, -1)
    memory = retain.sigmoid() * memory + admit.sigmoid() * news.tanh()
    return [reveal.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, fed_back: Tensor, hidden: Tensor) -> list[Tensor]:
    gated = 2 * hidden.shape[-1]
    reset, retain = (given[..., :gated] + fed_back[..., :gated]).sigmoid().chunk(2, -1)
    news = (given[..., gated:] + reset * fed_back[..., gated:]).tanh()
    return [(hidden - news) * retain + news]


_CELLS: dict[Any, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda given, fed_back, hidden: [(given + fed_back).tanh()],
    aten.rnn_relu.input: lambda given, fed_back, hidden: [(given + fed_back).relu()],
}


def decompositions(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """They must be in the first tracing, in which torch's own would fix the length with no word."""
    targets = {node.target for node in calls_in(program) if _needs_respelling(node)}
    return {target: functools.partial(_decomposed, _CELLS[target]) for target in targets}


def _needs_respelling(node: fx.Node) -> bool:
    if node.target not in _CELLS:
        return False
    given = arguments_of(node)
    length = value_of(given["x"]).shape[int(given["batch_first"])]
    # The decomposition that lets torch export a dynamic length makes a `while_loop`, which ExecuTorch cannot write.
    decomposition = node.target.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd)  # type: ignore[union-attr]
    would_loop = "while_loop" in getattr(decomposition, "__name__", "")
    return (isinstance(length, torch.SymInt) or would_loop) and not (given["train"] and given["dropout"])


def _decomposed(cell: Cell, x: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    has_biases, layers, _, _, _, batch_first = options
    return _network(cell, x, state if cell is _lstm else [state], weights, has_biases, layers, batch_first)


def _network(
    cell: Cell,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if batch_first else x
    batch, directions = x.shape[1], states[0].shape[0] // layers
    is_filled = isinstance(batch, torch.SymInt) and isinstance(x.shape[0], torch.SymInt)
    if is_filled:  # A loop's state has a fixed shape, so the batch is filled up to its bound.
        filled = torch.arange(planned(size_of(batch))) % batch
        x, *states = (each.contiguous().index_select(1, filled) for each in (x, *states))
    own, finals = len(weights) // (layers * directions), []
    by_direction = [weights[start : start + own] for start in range(0, len(weights), own)]
    for first in range(0, layers * directions, directions):
        part = slice(first, first + directions)
        x, last = _layer(cell, x, [each[part] for each in states], by_direction[part], has_biases)
        finals.append(last)
    results = [x, *map(torch.cat, zip(*finals, strict=True))]
    if is_filled:
        results = [each.index_select(1, torch.arange(batch)) for each in results]
    return results[0].transpose(0, 1) if batch_first else results[0], *results[1:]


def _layer(
    cell: Cell, x: Tensor, states: Sequence[Tensor], weights: Sequence[Sequence[Tensor]], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    """Each direction has the input's and the state's weights, then any biases of both, then any projection."""

    length = x.shape[0]
    orders = torch.arange(length), torch.arange(length - 1, -1, -1)
    inputs = x, x.contiguous().index_select(0, orders[1])
    given = [linear(inputs[i], own[0], own[2] if has_biases else None) for i, own in enumerate(weights)]
    recurring = [weight for own in weights for weight in (own[1], *own[3 if has_biases else 2 :])]
    step = functools.partial(_step, cell, len(states), has_biases)
    rows = torch.stack(given, 1)
    *last, results = (unrolled if isinstance(length, int) else scan)(step, states, [rows], *recurring)
    # Older runtimes leave a loop's results as long as their bound, so the forward ones are picked too.
    return torch.cat([results[:, i].contiguous().index_select(0, orders[i]) for i in range(len(weights))], -1), last


def _step(cell: Cell, count: int, has_biases: bool, *arguments: Tensor) -> list[Tensor]:
    states, (given, *weights) = arguments[:count], arguments[count:]
    own = len(weights) // given.shape[0]
    by_direction = list(enumerate(weights[start : start + own] for start in range(0, len(weights), own)))
    fed_back = torch.stack([linear(states[0][i], *each[: 1 + has_biases]) for i, each in by_direction])
    hidden, *others = cell(given, fed_back, *states)
    if own > 1 + has_biases:
        hidden = torch.stack([linear(hidden[i], each[-1]) for i, each in by_direction])
    return [hidden, *others, hidden]
