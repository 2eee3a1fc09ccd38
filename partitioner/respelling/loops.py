"""Loops as ExecuTorch runs them: at least once, with a state and results of fixed shapes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def scan(
    step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], rows: Sequence[Tensor], *operands: Tensor
) -> list[Tensor]:
    """`step(*state, *row, *operands)` gives the next state, and then results, which are stacked."""

    def body(*arguments: Tensor) -> list[Tensor]:
        return [result.clone(memory_format=torch.contiguous_format) for result in step(*arguments)]

    with torch.no_grad():
        # Copies, since torch refuses states that share memory, as an LSTM's do that starts from one tensor of zeros.
        first = [x.clone(memory_format=torch.contiguous_format) for x in state]
        return list(torch.ops.higher_order.scan(body, first, list(rows), operands))


def unrolled(
    step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], rows: Sequence[Tensor], *operands: Tensor
) -> list[Tensor]:
    """As `scan`, for a fixed number of rows and with no loop."""
    results = []
    for row in zip(*rows, strict=True):
        made = step(*state, *row, *operands)
        state = made[: len(state)]
        results.append(made[len(state) :])
    return [*state, *map(torch.stack, zip(*results, strict=True))]


def blocks(count: int, size: int) -> Tensor:
    """Rows of `size` positions that cover `count`. There is at least one, and the last may go beyond."""
    steps = -(-count // size) if isinstance(count, int) else count // size + 1
    return torch.arange(steps)[:, None] * size + torch.arange(size)
