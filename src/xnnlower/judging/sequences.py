"""Checks a model with state over several calls, since a first call can't show whether the file remembers it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from xnnlower.judging.ceilings import MAGNIFIED_ROUNDING, Allowance
from xnnlower.judging.comparing import Check, compare
from xnnlower.judging.sensitivity import Jittering, rounding_allowance
from xnnlower.loading.programs import as_tensors, flat_module
from xnnlower.loading.sizes import shapes_of
from xnnlower.loading.state import written_buffers
from xnnlower.pipeline.preparing import Prepared
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import shared_state
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import RuntimeFailure, StockProcess
from xnnlower.support.errors import one_line
from xnnlower.support.tensors import to_numpy

_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class _Call:
    method: str
    arguments: list[Any]
    expected: list[Any]


def check_sequence(
    prepared: Prepared,
    bundle: Bundle,
    tolerances: Mapping[str, float],
    are_default: bool,
    process: StockProcess,
    allowances: list[Allowance],
) -> list[Check]:
    """Each method in its order, for a few rounds, on one load. Empty for a model without state."""
    if not any(map(written_buffers, prepared.programs.values())):
        return []
    for step in (1, 0):
        try:
            calls = _eager_calls(prepared, step)
            break
        except Exception as error:  # Such as a position beyond the cache.
            failure = error
    else:
        allowances.append(Allowance("state unchecked", f"eager fails on a later call ({one_line(failure)})"))
        return []
    if shares_memory := bool(shared_state(read_pte(bundle.pte))):
        reason = "the series of calls ran with share_memory_arenas, without which the file is wrong"
        allowances.append(Allowance("shared memory", reason))
    try:
        results = process.run_in_order(bundle, [(call.method, call.arguments) for call in calls], shares_memory)
    except RuntimeFailure as error:
        return [Check((), math.inf, f"in a series of calls, {error}", call=1)]
    checks, jittered = [], functools.cache(lambda: _eager_calls(prepared, step, Jittering))
    for number, (call, result) in enumerate(zip(calls, results, strict=True), 1):
        distance, problem = compare(result, call.expected, tolerances[call.method])
        if problem and are_default and distance <= MAGNIFIED_ROUNDING:
            allowance = rounding_allowance(jittered()[number - 1].expected, call.expected)
            if distance <= allowance.limit:
                allowances.append(allowance)
                problem = ""
        problem = problem and f"in call {number} of a series, {problem}"
        checks.append(Check(shapes_of(call.arguments), distance, problem, method=call.method, call=number))
    return checks


@torch.no_grad()
def _eager_calls(prepared: Prepared, step: int, runner: type[fx.Interpreter] = fx.Interpreter) -> list[_Call]:
    modules = {name: flat_module(program) for name, program in prepared.programs.items()}
    state: dict[str, torch.Tensor] = {}
    written = {name for program in prepared.programs.values() for name in written_buffers(program)}
    for module in modules.values():
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if name in written:
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, state.setdefault(name, buffer))
    calls = []
    for turn in range(max(_ROUNDS, *(len(model.samples) for model in prepared.models.values()))):
        for name, model in prepared.models.items():
            if len(model.samples) > 1:
                arguments = model.samples[turn % len(model.samples)]
            else:
                arguments = [_varied(argument, turn, step) for argument in model.arguments]
            results = pytree.tree_leaves(runner(modules[name]).run(*as_tensors(prepared.programs[name], arguments)))
            # A result may be the buffer itself, which later calls change.
            calls.append(_Call(name, arguments, [to_numpy(x.clone() if torch.is_tensor(x) else x) for x in results]))
    return calls


def _varied(argument: Any, turn: int, step: int) -> Any:
    """Other values of the same kind. Integers count up, as positions in a cache do."""
    if not isinstance(argument, np.ndarray):
        return argument
    return np.asarray(argument + turn * step) if argument.dtype.kind == "i" else np.roll(argument, turn)
