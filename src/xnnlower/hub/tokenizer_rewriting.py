"""Rewrites a tokenizer.json in the parts that ExecuTorch's runner implements as Hugging Face does.

The runner has no Metaspace, and of the normalizers only Prepend and Replace work. Of a Split by a regular expression it
keeps the matches alone. It ignores an added token's `lstrip` and `rstrip`, and it decodes each token apart.
"""

import re
from typing import Any

from tokenizers import Regex, pre_tokenizers

from xnnlower.hub.decoders.files import token_ids

Part = dict[str, Any]

_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
_START = "\ufdd0"  # Marks where a stretch of plain text begins. Unicode reserves it for such internal use.
_SPACES = r"[\t-\r\x{85}\p{Z}]*"  # The runner's \s is ASCII only.
_EVERY_KIND = "a A 1 . é 안 あ 漢 🙂\t\n"


def for_runner(stored: Part) -> Part:
    """What has no equivalent stays or is left out, so the result must still be tried."""
    normalizers, splits, decoders = (_parts(stored, name) for name in _LISTS)
    normalizers = [part for part in normalizers if part["type"] in ("Prepend", "Replace")]
    metaspace = next((part for part in splits if part["type"] == "Metaspace"), {})
    splits = [_covering(part) for part in splits if part is not metaspace]
    added, model = stored["added_tokens"], stored["model"]

    # The runner cuts out the added tokens first, and then can't tell what stood beside them. As plain entries of the
    # vocabulary they stay in the text, where rules can see them.
    scheme = metaspace.get("prepend_scheme", "never")
    inlined = added if scheme == "first" or any(token["lstrip"] or token["rstrip"] for token in added) else []
    names = sorted((token["content"] for token in inlined), key=len, reverse=True)
    if scheme != "never":
        space = metaspace["replacement"]
        normalizers += _prefixing(space, names, after_names=scheme == "always", unless=[" ", space])
    elif inlined and normalizers and normalizers[0]["type"] == "Prepend":
        normalizers[:1] = _prefixing(normalizers[0]["prepend"], names, after_names=True, unless=[])
    if metaspace:
        space = metaspace["replacement"]
        normalizers.append(_replace({"String": " "}, space))
        splits += [_split(f"{space}[^{space}]*|[^{space}]+")] * metaspace["split"]
    if inlined:
        normalizers = [_stripping(token) for token in inlined if token["lstrip"] or token["rstrip"]] + normalizers
        splits = [_covering(_split(_any_of(names))), *(_sparing(part, names) for part in splits)]
        model, added = model | {"vocab": token_ids(stored), "ignore_merges": True}, []

    decoders = [
        _replace({"String": part["replacement"]}, " ") if part["type"] == "Metaspace" else part
        for part in decoders
        if part["type"] != "Strip"
    ]
    rewritten = stored | {"added_tokens": added, "model": model | {"vocab": model["vocab"] | _fillers(stored)}}
    for name, parts in zip(_LISTS, (normalizers, splits, decoders), strict=True):
        if parts != _parts(stored, name):
            rewritten[name] = {"type": "Sequence", _LISTS[name]: parts} if parts else None
    return rewritten


def composes(stored: Part) -> bool:
    return any(part["type"] == "NFC" for part in _parts(stored, "normalizer"))


def _parts(owner: Part, name: str) -> list[Part]:
    part = owner.get(name)
    if part and part["type"] == "Sequence":
        return [leaf for inner in part[_LISTS[name]] for leaf in _parts({name: inner}, name)]
    return [part] if part else []


def _prefixing(prefix: str, names: list[str], after_names: bool, unless: list[str]) -> list[Part]:
    """Puts the prefix before plain text, except where that begins with one of `unless`."""
    marks = [_replace({"String": name}, name + _START) for name in names if after_names]
    needless = _replace({"Regex": rf"{_START}(?={_any_of(names + unless)}|\z)"}, "")
    return [*marks, {"type": "Prepend", "prepend": _START}, needless, _replace({"String": _START}, prefix)]


def _stripping(token: Part) -> Part:
    before, after = (_SPACES * token[side] for side in ("lstrip", "rstrip"))
    return _replace({"Regex": before + _any_of([token["content"]]) + after}, token["content"])


def _covering(part: Part) -> Part:
    """With a pattern that also matches the text between its matches."""
    pattern = part.get("pattern", {}).get("Regex")
    if pattern is None or part["behavior"] != "Isolated":
        return part
    is_covering = not pre_tokenizers.Split(Regex(pattern), "removed").pre_tokenize_str(_EVERY_KIND)
    return part if is_covering else _split(rf"{pattern}|[\s\S]+?(?={pattern}|\z)")


def _sparing(part: Part, names: list[str]) -> Part:
    pattern = part.get("pattern", {}).get("Regex")
    return part | {"pattern": {"Regex": f"{_any_of(names)}|{pattern}"}} if pattern else part


def _fillers(stored: Part) -> dict[str, int]:
    """The runner samples from as many logits as there are tokens, so a gap among the ids would hide the last ones."""
    ids = set(token_ids(stored).values())
    return {f"{_START}{gap}": gap for gap in range(max(ids)) if gap not in ids}


def _any_of(strings: list[str]) -> str:
    return "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", string) for string in strings)


def _replace(pattern: dict[str, str], content: str) -> Part:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _split(pattern: str) -> Part:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
