"""Takes the place of the kernels through which transformers' layers keep state other than keys and values.

Its models share a few such kernels, by the names of those in the packages causal-conv1d, fla and mamba-ssm. All of
them come down to two functions, `preceded` and `recur`.
"""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from xnnlower.hub.decoders.opaque import opaque

_TOKENS_AT_ONCE = 32


def preceded(x: torch.Tensor, count: int) -> torch.Tensor:
    """[1, channels, positions] with the `count` positions before it, which at the start of a text are zeros."""
    return functional.pad(x, (count, 0))


def recur(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, log_decay: torch.Tensor, rate: torch.Tensor | None
) -> torch.Tensor:
    """Each head has a matrix from keys to values. At each position it decays, learns a pair, and answers the query.

    With a `rate`, it learns that share of what it gets wrong for the key: the delta rule. Without, it adds the pair.
    All are [1, heads, positions, width]. The rate's width is 1, and the decay's is 1 or the keys'.
    """
    state, results = query.new_zeros(*key.shape[:2], key.shape[3], value.shape[3]), []
    for start in range(0, key.shape[2], _TOKENS_AT_ONCE):
        q, k, v, logs = (x[:, :, start : start + _TOKENS_AT_ONCE] for x in (query, key, value, log_decay))
        logs = logs.double().cumsum(2)  # Differences of large sums would lose their digits in float32.
        between = (logs[:, :, :, None] - logs[:, :, None]).clamp(max=0).float().exp()
        since_start, until_end = logs.float().exp(), between[:, :, -1]
        if rate is not None:
            share = rate[:, :, start : start + _TOKENS_AT_ONCE]
            system, missed = share * _likeness(k, k, between), share * (v - (k * since_start) @ state)
            v = torch.linalg.solve_triangular(system, missed, upper=False, unitriangular=True)
        results.append((q * since_start) @ state + _likeness(q, k, between) @ v)
        state = state * since_start[:, :, -1, :, None] + (k * until_end).mT @ v
    return torch.cat(results, 2)


def _likeness(readers: torch.Tensor, keys: torch.Tensor, decays: torch.Tensor) -> torch.Tensor:
    """Of each position's reader with what is left of each key up to its own."""
    if decays.shape[-1] == 1:
        return (readers @ keys.mT * decays[..., 0]).tril()
    return (readers[:, :, :, None] * keys[:, :, None] * decays).sum(-1).tril()


_opaque_preceded = opaque(preceded, lambda x, count: (*x.shape[:2], x.shape[2] + count))
_opaque_recur = opaque(recur, lambda query, key, value, *_: value.shape)


def _convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    channels, taps = weight.shape
    x = _opaque_preceded(x, (taps - 1) * dilation) if taps > 1 else x
    result = functional.conv1d(x, weight[:, None], bias, dilation=dilation, groups=channels)
    return result if activation is None else ACT2FN[activation](result)


def _by_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    """From [1, positions, groups] or [1, positions, groups, width]."""
    x = (x if x.dim() == 4 else x[..., None]).transpose(1, 2)
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    operands = query * query.shape[-1] ** -0.5, key, value, g, beta
    return _opaque_recur(*(_by_head(x, value.shape[2]) for x in operands)).transpose(1, 2).contiguous(), None


def _steps(steps: torch.Tensor, bias: torch.Tensor | None, softens: bool) -> torch.Tensor:
    steps = steps if bias is None else steps + bias
    return functional.softplus(steps) if softens else steps


def _mamba2(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, math.inf),
    **_: Any,
) -> torch.Tensor:
    steps = _steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    operands = (_by_head(each, x.shape[2]) for each in (C, B, x * steps[..., None], A * steps))
    result = _opaque_recur(*operands, None).transpose(1, 2).contiguous()
    return result if D is None else result + x * D[:, None]


def _mamba(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    delta_bias: torch.Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> torch.Tensor:
    """Each channel is a head, with values of width 1."""
    steps = _steps(dt, None if delta_bias is None else delta_bias[:, None], delta_softplus)
    query, key = (each.mT[:, None].expand(-1, x.shape[1], -1, -1) for each in (C, B))
    result = _opaque_recur(query, key, (x * steps)[..., None], steps[..., None] * A[:, None], None)[..., 0]
    result = result if D is None else result + x * D[:, None]
    return result if z is None else result * functional.silu(z)


_KERNELS = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}


def use_opaque_recurrences(model: torch.nn.Module) -> None:
    for module in model.modules():
        if forward := _with_our_kernels(type(module).forward):
            module.forward = types.MethodType(forward, module)


def _with_our_kernels(function: Any, callers: tuple[Any, ...] = ()) -> Callable[..., Any] | None:
    """A copy that calls them, or None if it calls none. transformers itself stays as it is."""
    if hasattr(function, "kernel_layer_name") and isinstance(function, torch.nn.Module):  # It wraps a function.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or function in callers:
        return None
    replaced: dict[str, Any] = {}
    for name in function.__globals__.keys() & function.__code__.co_names:
        called = function.__globals__[name]
        is_neighbour = getattr(called, "__module__", None) == function.__module__
        if ours := _KERNELS.get(name) or (is_neighbour and _with_our_kernels(called, (*callers, function))):
            replaced[name] = ours
    if not replaced:
        return None
    names = function.__globals__ | replaced
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
