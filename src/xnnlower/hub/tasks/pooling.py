"""What sentence-transformers does to a model's token vectors, read from the files that it saves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from xnnlower.hub.tasks.sources import Source
from xnnlower.hub.tasks.wrapped import Function
from xnnlower.support.errors import failing_as

# By name: the flag of older versions, and the pooling of [tokens, width]. Several are joined in this order.
_MODES: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / torch.ones_like(x[:, :1]).sum(0).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda x: (x * _ranks(x)).sum(0) / _ranks(x).sum(0)),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


@dataclasses.dataclass(frozen=True)
class Pooling:
    module: nn.Module  # From [tokens, width] to the embedding.
    longest: int | None
    lowers_case: bool
    prompt: str | None


def has_pooling(source: Source) -> bool:
    return any(_kind(step) == "Pooling" for step in source.settings("modules.json"))


def pooling_of(source: Source) -> Pooling:
    """A model that sentence-transformers did not save gets the mean of its tokens."""
    if not has_pooling(source):
        return Pooling(_pooled(["mean"]), None, False, None)
    own, prompts = source.settings("sentence_bert_config.json"), source.settings("config_sentence_transformers.json")
    prompt = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or None
    with failing_as(f"can't read the sentence-transformers modules of {source.name}"):
        steps = [_step(source, step, prompt) for step in source.settings("modules.json")[1:]]
    if width := prompts.get("truncate_dim"):
        steps.append(Function(lambda x: x[:width]))
    return Pooling(nn.Sequential(*steps), own.get("max_seq_length"), own.get("do_lower_case", False), prompt)


def _kind(step: Any) -> str:
    return str(step["type"]).rpartition(".")[2]


def _ranks(tokens: torch.Tensor) -> torch.Tensor:
    return torch.arange(tokens.shape[0], dtype=torch.float32)[:, None] + 1


def _pooled(modes: list[str]) -> nn.Module:
    return Function(lambda tokens: torch.cat([_MODES[mode][1](tokens) for mode in modes]))


def _step(source: Source, step: Any, prompt: str | None) -> nn.Module:
    if _kind(step) == "Normalize":
        return Function(lambda x: functional.normalize(x, dim=0))
    if _kind(step) not in ("Pooling", "Dense"):
        raise source.refusal(f"its module {_kind(step)} is none of Pooling, Dense and Normalize")
    if not (settings := source.settings(f"{step['path']}/config.json")):
        raise source.refusal(f"it lacks {step['path']}/config.json")
    if _kind(step) == "Dense":
        return _dense(source, step["path"], settings)
    if prompt and not settings.get("include_prompt", True):
        raise source.refusal("its pooling leaves out the tokens of its prompt")
    modes = settings.get("pooling_mode") or [name for name in _MODES if settings.get(f"pooling_mode_{_MODES[name][0]}")]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= _MODES.keys():
        raise source.refusal(f"its pooling is none of {', '.join(_MODES)}")
    return _pooled(modes)


def _dense(source: Source, folder: str, settings: Any) -> nn.Module:
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise source.refusal(f"{folder} is more than a linear layer and one of {', '.join(_ACTIVATIONS)}")
    if not (file := source.file(f"{folder}/model.safetensors")):
        raise source.refusal(f"it lacks {folder}/model.safetensors")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"]).requires_grad_(False)
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in load_file(file).items()})
    return nn.Sequential(linear, getattr(nn, activation)())
