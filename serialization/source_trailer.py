"""Each node's origin in the user's model, stored after a blob's constants, where ExecuTorch never looks."""

import json
from collections.abc import Mapping

from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import Source

_MAGIC_AND_VERSION = b"XLSRC001"


def write_sources(sources: Mapping[int, Source]) -> bytes:
    if not sources:
        return b""
    # Repeated layers share their op names and source lines, so each text is stored once.
    texts: dict[str, int] = {}
    rows = [
        [handle, *(texts.setdefault(text, len(texts)) for text in (source.op, source.module, source.line))]
        for handle, source in sorted(sources.items())
    ]
    return _MAGIC_AND_VERSION + json.dumps({"texts": list(texts), "sources": rows}, separators=(",", ":")).encode()


def read_sources(trailer: memoryview) -> dict[int, Source]:
    """A trailer of any other version is skipped, since the graph runs without it."""
    if trailer[: len(_MAGIC_AND_VERSION)] != _MAGIC_AND_VERSION:
        return {}
    try:
        document = json.loads(bytes(trailer[len(_MAGIC_AND_VERSION) :]))
        texts = [str(text) for text in document["texts"]]
        return {
            int(handle): Source(texts[op], texts[module], texts[line])
            for handle, op, module, line in document["sources"]
        }
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise FormatError(f"the blob's table of source lines is damaged ({error})") from None
