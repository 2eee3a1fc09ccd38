"""Takes the place of a model's experts, through transformers' interface, so that each of their layers is one node."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from xnnlower.hub.decoders.opaque import opaque
from xnnlower.quantization.graph.deferred import Deferred, loaded, stacked
from xnnlower.quantization.graph.routed import routed_linear

_opaque_linear = opaque(routed_linear, lambda x, weight, _, chosen, experts: (*chosen.shape, len(weight) // experts))


def use_opaque_experts(model: Any) -> None:
    layers = [module for module in model.modules() if hasattr(module, "is_transposed") and hasattr(module, "has_gate")]
    for module in layers:
        module.expert_count = len(module.down_proj)
        for name in _projections(module):
            each = getattr(module, name)
            matrices = [_matrix(each, expert, module.is_transposed) for expert in range(len(each))]
            module._parameters[name] = stacked(matrices)
            if module.has_bias:
                module._parameters[f"{name}_bias"].data = loaded(getattr(module, f"{name}_bias")).flatten()
    if layers:
        ExpertsInterface.register("xnnlower", _experts)
        model.set_experts_implementation("xnnlower")


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _matrix(weights: torch.Tensor, expert: int, is_transposed: bool) -> Deferred:
    if is_transposed:
        return Deferred(weights.shape[:0:-1], lambda rows: weights[expert].T[rows])
    return Deferred(weights.shape[1:], lambda rows: weights[expert][rows])


def _experts(module: Any, hidden_states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return _opaque_linear(x, getattr(module, name), bias, chosen, module.expert_count)

    up, down = _projections(module)
    x = project(hidden_states[:, None], up).flatten(0, 1)
    x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    x = project(x.unflatten(0, chosen.shape), down)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x.flatten(0, 1), chosen.flatten()).unflatten(0, chosen.shape)
    return (weights[:, None] @ x).squeeze(1)
