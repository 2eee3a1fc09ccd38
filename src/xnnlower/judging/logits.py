"""Compares a file's logits with the original model's, and with those that its own weights should give."""

from __future__ import annotations

import dataclasses
import itertools

import torch
from torch import fx

from xnnlower.quantization.rounding.simulation import Simulation

# Errors are relative to the spread of the logits. Float arithmetic in another order stays far below this.
_FLOAT_ERROR = 1e-3
_DECODING = (1, 1, 1, 1, 1, 1, 2, 5)


@dataclasses.dataclass(frozen=True)
class Closeness:
    divergence: float  # The mean Kullback-Leibler divergence from the original's next-token distribution, in nats.
    same_top_token: float  # The share of positions at which both rank the same token first.
    positions: int
    decibels: float  # The spread of the original's logits over that of their errors.

    @staticmethod
    def of(logits: torch.Tensor, original: torch.Tensor) -> Closeness:
        got, want = logits.log_softmax(-1), original.log_softmax(-1)
        divergence = (want.exp() * (want - got)).sum(-1).mean().clamp(min=0)
        same_top_token = (got.argmax(-1) == want.argmax(-1)).float().mean()
        decibels = -10 * _errors(logits, original).square().mean().log10()
        return Closeness(float(divergence), float(same_top_token), len(got), float(decibels))


def piece_ends(length: int, chunk: int) -> list[int]:
    """Where to cut a text, so that feeding it tries one token, a whole chunk, and small pieces deep in the cache."""
    ends = itertools.accumulate(itertools.chain([1, min(chunk, length // 2)], itertools.cycle(_DECODING)))
    return [*itertools.takewhile(lambda end: end < length, ends), length]


def with_positions(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tokens, torch.arange(tokens.shape[1])[None]


def sampled_surprise(logits: torch.Tensor) -> torch.Tensor:
    """Its square gradient is, on average, the curvature of the divergence from these logits."""
    rows = logits.flatten(0, -2)
    drawn = torch.multinomial(rows.detach().softmax(-1), 1, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.cross_entropy(rows, drawn[:, 0], reduction="sum")


@dataclasses.dataclass(frozen=True)
class Reference:
    """Rounding activations is chaotic: one last bit changes a rounding, and that changes all later ones.

    So a file can't be held to the bits of a simulation. It is held to the graph whose activations are not rounded,
    and may be about as far from that as the simulation is.
    """

    logits: torch.Tensor
    noise: torch.Tensor  # The simulation's error at each position.

    @staticmethod
    @torch.no_grad()
    def of(
        module: fx.GraphModule,
        tokens: torch.Tensor,
        rows: list[int],
        columns: list[int],
        unrounded: fx.GraphModule | None = None,
    ) -> Reference:
        """`unrounded` takes the module's place without rounding, if it holds results that differ then."""
        simulated = Simulation(module).run(*with_positions(tokens))[0, rows][:, columns]
        exact = Simulation(unrounded or module, rounds_inputs=False).run(*with_positions(tokens))[0, rows][:, columns]
        return Reference(exact, _errors(simulated, exact))

    def disagreement(self, logits: torch.Tensor) -> str:
        errors = _errors(logits, self.logits)
        for name, statistic, slack in (("typically", torch.median, 2), ("at worst", torch.max, 4)):
            error, allowed = statistic(errors), slack * statistic(self.noise) + _FLOAT_ERROR
            if not error <= allowed:
                return (
                    f"its logits are {name} off by {error:.2%} of their spread, where rounding explains {allowed:.2%}"
                )
        return ""


def _errors(logits: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Adding the same to all logits changes no probability, so that is no error."""
    return (logits - exact).std(-1) / exact.std(-1).clamp(min=torch.finfo().tiny)
