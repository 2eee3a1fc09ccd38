"""What a language model's .pte tells the runner, and where its tokenizer lies. Imports no torch."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from xnnlower.serialization.program import Program, Tensor
from xnnlower.support.files import FilePath

TOKENIZER_FILE = "tokenizer.json"
# The methods that the multimodal runner calls.
EMBEDDING, VISION, DECODER = "token_embedding", "vision_encoder", "text_decoder"


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    context: int  # The tokens that the cache holds.
    chunk: int  # The most tokens that one call takes.
    vocabulary: int
    end_tokens: list[int]
    positions: int  # The tokens of a whole chat. Past the context, the oldest are forgotten.

    @staticmethod
    def of(program: Program) -> LanguageModel | None:
        """None unless the program has the runner's form, whoever exported it."""
        constants = functools.partial(_constants, program)
        forward, chunk = program.methods.get("forward"), constants("get_max_seq_len")
        if forward is None or not chunk or len(forward.inputs) != 2 or len(forward.outputs) != 1:
            return None
        tokens, position, logits = (forward.values[index] for index in (*forward.inputs, *forward.outputs))
        if not (isinstance(tokens, Tensor) and isinstance(position, Tensor) and isinstance(logits, Tensor)):
            return None
        if len(tokens.sizes) != 2 or position.sizes != (1,):
            return None
        context = constants("get_max_context_len") or chunk
        positions = constants("get_max_positions") or context
        longest_call = min(chunk[0], tokens.sizes[1])
        return LanguageModel(context[0], longest_call, logits.sizes[-1], constants("get_eos_ids"), positions[0])

    def constant_methods(self) -> dict[str, Any]:
        methods = {
            "get_max_context_len": self.context,
            "get_max_seq_len": self.chunk,
            "get_max_positions": self.positions,
            "get_vocab_size": self.vocabulary,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": True,
            "enable_dynamic_shape": True,
        }
        return methods | ({"get_eos_ids": self.end_tokens} if self.end_tokens else {})


def tokenizer_folder(pte: FilePath) -> Path:
    """Named after the file, so that several models can share a folder."""
    return Path(pte).with_suffix(".tokenizer")


def token_ids(stored: dict[str, Any]) -> dict[str, int]:
    """By name, from the contents of a tokenizer.json."""
    return stored["model"]["vocab"] | {token["content"]: token["id"] for token in stored["added_tokens"]}


@dataclasses.dataclass(frozen=True)
class Sight:
    """How an image enters a prompt, in a file that also has the methods of ExecuTorch's multimodal runner."""

    marker: str  # Where the chat template has this, the runner gets the opening, the image and the closing.
    opening: str
    closing: str
    token: int  # What stands for each of an image's positions among a prompt's tokens.
    length: int  # Those positions.
    piece: int  # The most tokens of one input. The runner does not cut a longer one into chunks.

    @staticmethod
    def of(program: Program) -> Sight | None:
        found = [_constants(program, f"get_image_{field.name}") for field in dataclasses.fields(Sight)]
        return Sight(*(values[0] for values in found)) if all(found) else None

    def constant_methods(self) -> dict[str, Any]:
        return {f"get_image_{name}": value for name, value in vars(self).items()}


def _constants(program: Program, name: str) -> list[Any]:
    method = program.methods.get(name)
    return [method.values[index] for index in method.outputs] if method else []
