"""Opens a model on the Hugging Face hub or in a folder. What can be refused without its weights is refused first."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

DEFAULT_CONTEXT = 2048
_SHORTEST_CONTEXT = 8


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    config: Any
    tokenizer: Any
    trust_remote_code: bool

    @staticmethod
    def open(source: FilePath, trust_remote_code: bool) -> Pretrained:
        name = os.path.expanduser(source)
        if Path(name).is_file():
            raise ToolError(f"{name} is a file; give the folder that has config.json, or a name on the hub")
        if Path(name).is_dir() and not Path(name, "config.json").is_file():
            raise ToolError(f"the folder {name} has no config.json")
        if not Path(name).exists() and (name.startswith((".", os.sep)) or name.count("/") > 1):
            raise ToolError(f"there is no folder {name}")
        with failing_as(f"can't open {name}"):
            settings, _ = PreTrainedConfig.get_config_dict(name)
            try:
                config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            except ValueError:
                if "auto_map" not in settings or trust_remote_code:
                    raise
                raise ToolError(f"{name} comes with code of its own; --trust-remote-code lets it run") from None
        is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in settings.get(
            "auto_map", ()
        )
        if config.is_encoder_decoder or not is_decoder:
            raise ToolError(f"{name} can't be served: a {config.model_type} model is not a decoder of text alone")
        if settings.get("quantization_config"):
            raise ToolError(f"{name} can't be served: it is quantized already; give the model that it was made from")
        with failing_as(f"can't open the tokenizer of {name}"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        # Without its files, transformers makes one that has only special tokens.
        if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
            raise ToolError(f"{name} has no tokenizer; save one there with save_pretrained")
        return Pretrained(name, config, tokenizer, trust_remote_code)

    def context(self, wanted: int | None, notes: list[str]) -> int:
        longest = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        context = DEFAULT_CONTEXT if wanted is None else wanted
        if context < _SHORTEST_CONTEXT:
            raise ToolError(f"the context must be at least {_SHORTEST_CONTEXT} tokens, not {context}")
        if longest is None or context <= longest:
            return context
        if wanted is not None:
            raise ToolError(f"{self.name} has {longest} positions, so it can't have a context of {wanted}")
        notes.append(f"The context is {longest} tokens, which is all that the model has positions for.")
        return int(longest)

    def load(self) -> Any:
        with failing_as(f"can't load the weights of {self.name}"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, trust_remote_code=self.trust_remote_code, output_loading_info=True
            )
        model, found = loaded
        if missing := sorted(found["missing_keys"]):  # transformers fills them with random numbers.
            raise ToolError(f"{self.name} lacks {len(missing)} of a language model's weights, such as {missing[0]}")
        return model.eval().requires_grad_(False)

    def end_tokens(self, generation: GenerationConfig) -> list[int]:
        """Chat models often name the end of a turn in one of these three places and the end of a text in another."""
        found: set[int] = set()
        for owner in (self.config.get_text_config(), generation, self.tokenizer):
            ids = getattr(owner, "eos_token_id", None)
            found.update([ids] if isinstance(ids, int) else ids or ())
        return sorted(found)
