"""Short convolutions and recurrences that go on from the call before. These functions are traced into the file."""

import torch

# The runtime has only the delta rule. At this rate, with values as much larger, what it unlearns is below one bit.
_NO_UNLEARNING = 2.0**-60


def empty_state(elements: int) -> torch.Tensor:
    """The first row stays zero, and the second holds the state."""
    return torch.zeros(1, 2, 1, elements)


def state_row(positions: torch.Tensor) -> torch.Tensor:
    """The runner's reset() keeps every buffer, so a chat starts afresh by reading the zeros. No NaN survives that."""
    return positions[0, :1].clamp(max=1)


def preceded_by_state(x: torch.Tensor, count: int, state: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([state.index_select(1, row).view(1, count, -1), x.mT], 1)
    _store(joined[:, -count:], state)
    return joined.mT


def recur_from_state(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    rate: torch.Tensor | None,
    state: torch.Tensor,
    row: torch.Tensor,
) -> torch.Tensor:
    if rate is None:
        rate, value = torch.full_like(value[..., :1], _NO_UNLEARNING), value * (1 / _NO_UNLEARNING)
    earlier = state.index_select(1, row).view(*key.shape[:2], key.shape[3], value.shape[3])
    operands = query, key, value, log_decay.exp().squeeze(3), rate[..., 0], earlier
    result, later = torch.ops.llama.gated_delta_rule(*(x.contiguous() for x in operands))
    _store(later, state)
    return result


def _store(value: torch.Tensor, state: torch.Tensor) -> None:
    torch.ops.llama.update_cache(value.reshape(1, 1, 1, -1), state, 1)
