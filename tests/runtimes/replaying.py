"""Holds a runner against eager, on a lowered file and a series of calls."""

import torch

from tests.lowering import assert_matches
from xnnlower.support.tensors import to_numpy, to_torch


def replay(runner, pte, calls, method="forward"):
    """One load, then each call in turn. `calls` are (arguments, expected, tolerance), and None expects nothing."""
    outcome = runner.calls(pte, [[to_numpy(x) for x in arguments] for arguments, _, _ in calls], method)
    for results, (_, expected, tolerance) in zip(outcome.results, calls, strict=True):
        if expected is not None:
            assert_matches([to_torch(result) for result in results], expected, tolerance)


@torch.no_grad()
def eager_calls(model, samples, tolerance=1e-5):
    return [(sample, model(*sample), tolerance) for sample in samples]
