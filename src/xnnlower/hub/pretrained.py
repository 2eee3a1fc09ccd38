"""Opens a model on the Hugging Face hub or in a folder. What can be refused without its weights is refused first."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
)
from transformers.utils import cached_file, find_adapter_config_file

from xnnlower.hub.configs import checked_name, open_config, open_tokenizer
from xnnlower.hub.weights import load_deferred, merge_adapter
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath

DEFAULT_CONTEXT = 2048
_SHORTEST_CONTEXT = 8
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_PROCESSORS = "preprocessor_config.json", "processor_config.json"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    base: str  # What has the configuration and the weights. It differs from the name of a LoRA adapter.
    config: Any
    tokenizer: Any
    trust_remote_code: bool
    sees: bool = False  # Whether it is loaded with its vision tower.

    @staticmethod
    def open(source: FilePath, trust_remote_code: bool) -> Pretrained:
        name = checked_name(source)
        with failing_as(f"can't open {name}"):
            base = _base_of(name)
            owner = name if name == base or _file(name, "tokenizer_config.json") else base
        config = open_config(base, trust_remote_code)
        if config.is_encoder_decoder or not (_has_text_class(config) or _has_image_class(config)):
            raise ToolError(f"{name} can't be served: a {config.model_type} model is not a decoder of text")
        if getattr(config, "quantization_config", None):
            raise ToolError(f"{base} can't be served: it is quantized already; give the model that it was made from")
        tokenizer = open_tokenizer(owner, trust_remote_code)
        return Pretrained(name, base, config, tokenizer, trust_remote_code)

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

    def processor(self) -> Any:
        """For its images, or None if it has none."""
        owners = [name for name in (self.name, self.base) if any(_file(name, file) for file in _PROCESSORS)]
        if not owners or not _has_image_class(self.config):
            return None
        with failing_as("its processor does not open"):
            return AutoProcessor.from_pretrained(owners[0], trust_remote_code=self.trust_remote_code)

    @property
    def _kind(self) -> Any:
        return AutoModelForCausalLM if _has_text_class(self.config) and not self.sees else AutoModelForImageTextToText

    @functools.cached_property
    def _outline(self) -> Any:
        """The model with only the shapes of its weights, so that nothing is downloaded yet."""
        with failing_as(f"can't build {self.name}"), torch.device("meta"):
            return self._kind.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code)

    @property
    def embedded_tokens(self) -> int:
        """At most. An adapter may bring a longer table than its base has."""
        return self._outline.get_input_embeddings().num_embeddings if self.base == self.name else sys.maxsize

    def weights(self) -> set[torch.Tensor]:
        """The shapes of those that go into the file."""
        model = self._outline
        parts = [model] if self.sees else [model.get_decoder(), model.get_output_embeddings()]
        return {tensor for part in parts for tensor in part.parameters()}

    def load(self, scratch: Path, notes: list[str]) -> Any:
        """It reads its matrices from their files, and from some in `scratch`, for as long as it is used."""
        with failing_as(f"can't load the weights of {self.base}"):
            model, unused = load_deferred(self._kind, self.base, scratch, self.trust_remote_code)
        if self.base != self.name:
            with failing_as(f"can't merge {self.name} into {self.base}"):
                model = merge_adapter(model, self.name, scratch)
            notes.append(f"The adapter is merged into {self.base}.")
        configs = {name: getattr(self.config, name, None) for name in self.config.sub_configs}
        others = [name for name, each in configs.items() if each and each is not self.config.get_text_config()]
        towers = [name.removesuffix("_config") for name in others if name.endswith("_config")]
        if left_out := [f"its {name} tower" for name in towers if not (self.sees and name == "vision")]:
            notes.append(f"The file has the model without {' and '.join(left_out)}.")
        elif unused:
            notes.append(f"The decoder has no use for {len(unused)} of the stored weights, such as {unused[0]}.")
        return model

    def version(self) -> object:
        """What changes when its files do, or the code that builds it. They must have been downloaded."""
        configs = _file(self.base, _CONFIG), _file(self.name, _ADAPTER)
        files = [file for config in configs if config for file in Path(config).parent.iterdir()]
        stored = sorted(file for file in files if file.suffix in (".json", ".safetensors", ".bin"))
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in stored]
        return transformers.__version__, self.sees, stamps

    def end_tokens(self, generation: GenerationConfig) -> list[int]:
        """Chat models often name the end of a turn in one of these three places and the end of a text in another."""
        found: set[int] = set()
        for owner in (self.config.get_text_config(), generation, self.tokenizer):
            ids = getattr(owner, "eos_token_id", None)
            found.update([ids] if isinstance(ids, int) else ids or ())
        return sorted(found)


def _has_text_class(config: Any) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())


def _has_image_class(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _base_of(name: str) -> str:
    if not (adapter := find_adapter_config_file(name)):
        return name
    settings = json.loads(Path(adapter).read_bytes())
    if settings.get("peft_type") != "LORA":
        raise ToolError(f"{name} is an adapter of the kind {settings.get('peft_type')}, and only LoRA is merged")
    try:
        if not (base := settings.get("base_model_name_or_path")):
            raise ToolError("it names none")
        return checked_name(base)
    except ToolError as reason:
        raise ToolError(f"can't find the base of {name}: {reason}; set base_model_name_or_path in {adapter}") from None
