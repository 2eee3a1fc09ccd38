"""Opens the configuration and the tokenizer of a model on the Hugging Face hub or in a folder."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath


def checked_name(source: FilePath) -> str:
    name = os.path.expanduser(source)
    if Path(name).is_file():
        raise ToolError(f"{name} is a file; give the folder that has config.json, or a name on the hub")
    if not Path(name).exists() and (name.startswith((".", os.sep)) or name.count("/") > 1):
        raise ToolError(f"there is no folder {name}")
    return name


def open_config(name: str, trust_remote_code: bool) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise ToolError(f"the folder {name} has no config.json")
    with failing_as(f"can't open {name}"):
        settings, _ = PreTrainedConfig.get_config_dict(name)
        try:
            return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        except ValueError:
            if "auto_map" not in settings or trust_remote_code:
                raise
            raise ToolError(f"{name} comes with code of its own; --trust-remote-code lets it run") from None


def open_tokenizer(name: str, trust_remote_code: bool) -> Any:
    with failing_as(f"can't open the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Without its files, transformers makes one that has only special tokens.
    if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
        raise ToolError(f"{name} has no tokenizer; save one there with save_pretrained")
    return tokenizer
