"""The tokenizer.json beside a task's file."""

import json
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers

from xnnlower.hub.tasks.sources import Source
from xnnlower.hub.tokenizer_rewriting import for_runner
from xnnlower.support.errors import ToolError

_DEFAULT_LENGTH = 512
_SHORTEST_LIMIT = 8
_END = "<|end|>"


def longest_text(source: Source, wanted: int | None, own: int | None = None) -> int:
    """In tokens. `own` is a length that the model comes with."""
    limits = [source.tokenizer.model_max_length, getattr(source.config, "max_position_embeddings", None)]
    limit = min(each for each in limits if each and each > 0)
    if wanted is None:
        return min(own or _DEFAULT_LENGTH, limit)
    if not _SHORTEST_LIMIT <= wanted <= limit:
        raise ToolError(f"--max-length must be from {_SHORTEST_LIMIT} to {limit} for {source.name}, not {wanted}")
    return wanted


def for_text(source: Source, longest: int, lowers_case: bool = False) -> Tokenizer:
    """It cuts a text to what the file takes, and pads none."""
    tokenizer = Tokenizer.from_str(json.dumps(_stored(source)))
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest, direction=source.tokenizer.truncation_side)
    if lowers_case:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    return tokenizer


def for_speech(source: Source) -> Tokenizer:
    """The speech runner shows every token that it gets, so special ones are made to show as nothing."""
    stored = _stored(source)
    if (kind := stored["model"]["type"]) != "BPE":
        raise source.refusal(f"its tokenizer is a {kind} model, and ExecuTorch's speech runner has only BPE")
    unseen = [token["content"] for token in stored["added_tokens"] if token["special"]]
    stored = for_runner(stored)
    blanks = [{"type": "Replace", "pattern": {"String": name}, "content": ""} for name in unseen]
    steps = blanks + (own.get("decoders", [own]) if (own := stored["decoder"]) else [])
    return Tokenizer.from_str(json.dumps(stored | {"decoder": {"type": "Sequence", "decoders": steps}}))


def of_letters(letters: Sequence[str]) -> Tokenizer:
    """Token n shows as letter n, and one more as nothing. Two letters may be the same, so the tokens are numbered."""
    names = [f"<|{number}|>" for number in range(len(letters))]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate([*names, _END])}, []))
    tokenizer.add_special_tokens([_END])
    shown = zip([*names, _END], [*letters, ""], strict=True)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(name, letter) for name, letter in shown])
    return tokenizer


def _stored(source: Source) -> Any:
    if not hasattr(source.tokenizer, "backend_tokenizer"):
        raise source.refusal(f"its {type(source.tokenizer).__name__} has no tokenizer.json form for an app to read")
    return json.loads(source.tokenizer.backend_tokenizer.to_str())
