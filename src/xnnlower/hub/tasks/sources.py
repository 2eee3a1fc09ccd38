"""A pretrained model's files, and what the user asks of its export."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from xnnlower.hub.configs import open_config, open_tokenizer
from xnnlower.support.errors import ToolError, failing_as


@dataclasses.dataclass(frozen=True)
class Wishes:
    """None leaves the choice to the model."""

    frame: tuple[int, int] | None = None  # The width and the height.
    language: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """Each part is opened on first use, so that what can be refused without the weights is refused first."""

    name: str
    trust_remote_code: bool

    @functools.cached_property
    def config(self) -> Any:
        return open_config(self.name, self.trust_remote_code)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return open_tokenizer(self.name, self.trust_remote_code)

    @functools.cached_property
    def image_processor(self) -> Any:
        return self._opened("image processor", transformers.AutoImageProcessor)

    @functools.cached_property
    def feature_extractor(self) -> Any:
        return self._opened("feature extractor", transformers.AutoFeatureExtractor)

    @property
    def labels(self) -> list[str]:
        names = self.config.id2label
        return [str(names.get(number, number)) for number in range(max(names) + 1)]

    def file(self, path: str) -> Path | None:
        with failing_as(f"can't open {self.name}"):
            found = cached_file(self.name, path, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def settings(self, path: str) -> Any:
        """The contents of a JSON file, or nothing if the model has no such file."""
        with failing_as(f"can't read {path} of {self.name}"):
            return json.loads(file.read_bytes()) if (file := self.file(path)) else {}

    def load(self, auto_class: Any, unused: str | None = None) -> Any:
        """The weights of a module that is called `unused` may be missing."""
        with failing_as(f"can't load the weights of {self.name}"):
            model, found = auto_class.from_pretrained(
                self.name, dtype=torch.float32, trust_remote_code=self.trust_remote_code, output_loading_info=True
            )
        # transformers fills what is missing with random numbers.
        if missing := sorted(key for key in found["missing_keys"] if unused not in key.split(".")):
            raise self.refusal(f"it was not trained for this task, and lacks weights such as {missing[0]}")
        return model.eval().requires_grad_(False)

    def refusal(self, reason: str) -> ToolError:
        return ToolError(f"{self.name} can't be served: {reason}")

    def _opened(self, what: str, auto_class: Any) -> Any:
        with failing_as(f"can't open the {what} of {self.name}"):
            return auto_class.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
