"""Attention over a cache of keys and values, composed from products that a delegate can take."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from xnnlower.backend.operators.decoders import ATTEND_IN_CACHE, SCALED
from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.stock.views import rows_in_place

_HIDDEN = -1e30
# XNNPACK plans a delegate's memory anew whenever a product grows, so the part of the cache that is read grows in steps.
GROWTH = 16


def kept_tokens(context: int) -> int:
    """The first tokens, which are never forgotten. Attention rests on a few of them, and a system prompt lies there."""
    return max(4, context // 16)


@dataclasses.dataclass(frozen=True)
class Ring:
    """A token sees the `kept` first tokens and the `recent` last, as far as the layer's own window lets it.

    A key holds its position already, so the order of the slots does not matter. New tokens take those of the oldest.
    """

    kept: int
    recent: int
    window: int
    size: int

    @staticmethod
    def of(form: LanguageModel, window: int) -> Ring:
        kept = 0 if 0 < window <= form.context else kept_tokens(form.context)
        seen = min(window or form.context, form.context)
        # A chunk's last token must not take a slot that its first one sees.
        return Ring(kept, seen - kept, window, min(seen + form.chunk - 1, form.positions))


# The functions below are traced into the file.


def filled(positions: torch.Tensor, size: int) -> Any:
    """How many slots are read: this chat's, and some of those `ahead`. What an earlier one left is never read."""
    count = ((torch.div(positions[0, -1], GROWTH, rounding_mode="trunc") + 1) * GROWTH).clamp(max=size).item()
    torch._check(count >= 1)
    torch._check(count <= size)
    return count


def ahead(positions: torch.Tensor, size: int) -> torch.Tensor:
    """The next positions, whose slots are cleared. The newest stands in for those whose slots are in use."""
    newest = positions[:, -1:]
    coming = newest + torch.arange(1, GROWTH)
    return torch.where(coming < size, coming, newest)


def slots(positions: torch.Tensor, kept: int, size: int, heads: int) -> torch.Tensor:
    """For each token and each head. A head's slots lie together."""
    lap = size - kept
    own = torch.minimum(positions, (positions + -kept % lap) % lap + kept)
    return (own.view(-1, 1) + torch.arange(0, heads * size, size)).view(1, -1)


def last_seen(positions: torch.Tensor, count: int, kept: int, recent: int, window: int, size: int) -> torch.Tensor:
    """Two rows: the position that each slot holds, and the last one that sees it."""
    places, newest = torch.arange(count), positions[0, -1:]
    is_kept = places < kept
    held = torch.where(is_kept | (places > newest), places, newest - (newest - places) % (size - kept))
    return torch.stack([held, held + torch.where(is_kept, (window or 2**30) - 1, recent - 1)]).float()


def mask(positions: torch.Tensor, spans: torch.Tensor, group: int, is_image: torch.Tensor | None) -> torch.Tensor:
    """With a row for each token and each of a `group` of heads. Where `is_image` is 1, they also see the later ones."""
    rows = positions.float().T.expand(-1, group).reshape(-1, 1)
    furthest = rows if is_image is None else torch.maximum(rows, positions[:, -1:].float() * is_image)
    return torch.maximum(spans[:1] - furthest, rows - spans[1:]).clamp(0, 1) * _HIDDEN


def written(
    cache: torch.Tensor, new: torch.Tensor, slots: torch.Tensor, zeros: torch.Tensor, cleared: torch.Tensor, count: int
) -> list[torch.Tensor]:
    """Each head's filled slots, with the new ones."""
    _, slot_count, _, width = cache.shape
    torch.ops.llama.update_cache_with_indices(zeros, cache, 0, cleared)
    torch.ops.llama.update_cache_with_indices(
        new.transpose(1, 2).reshape(1, -1, 1, width).contiguous(), cache, 0, slots
    )
    return [rows_in_place(cache, first, count) for first in range(0, slot_count, slot_count // new.shape[1])]


def attend_in_cache(
    query: torch.Tensor,
    keys: list[torch.Tensor],
    values: list[torch.Tensor],
    mask: torch.Tensor,
    scale: torch.Tensor,
    cap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    return ATTEND_IN_CACHE(SCALED(query.transpose(1, 2), scale), keys, values, mask, cap, sinks).transpose(1, 2)
