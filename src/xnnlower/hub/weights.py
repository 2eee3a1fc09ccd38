"""Loads a language model whose matrices stay on disk, with a LoRA adapter merged in if it has one."""

import contextlib
import copy
import logging
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]
from safetensors import safe_open
from safetensors.torch import save_file

from xnnlower.quantization.graph.deferred import Deferred, row_blocks
from xnnlower.quantization.graph.stored import replace_tensors
from xnnlower.support.errors import ToolError

_FEWEST_DEFERRED = 2**12  # Elements.


def load_deferred(kind: Any, name: str, scratch: Path, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """The model as an auto class of transformers builds it, and the names of the stored weights that it has no use for.

    What transformers must convert, such as experts that are stored one by one, it saves again in `scratch`.
    """
    with _without_offloading_notice():
        both: Any = kind.from_pretrained(
            name,
            dtype=torch.float32,
            device_map={"": "disk"},
            offload_folder=str(scratch),
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, found = both
    if missing := sorted(found["missing_keys"]):  # transformers fills them with random numbers.
        raise ToolError(f"{name} lacks {len(missing)} of a language model's weights, such as {missing[0]}")
    index = model.get_input_embeddings()._hf_hook.weights_map.dataset.index
    remove_hook_from_module(model, recurse=True)
    del model.hf_device_map
    # Tied weights are stored under one of their names, or under each.
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    paths = [path for path, _ in model.named_parameters(remove_duplicate=False)]
    weights = {
        path: _stored(index[path]["safetensors_file"], index[path]["weight_name"]) for path in paths if path in index
    }
    for twin, first in tied.items():
        if first not in weights or twin not in weights or _are_equal(weights[first], weights[twin]):
            weights[first] = weights[twin] = weights[first if first in weights else twin]
    for path in paths:
        owner, _, attribute = path.rpartition(".")
        model.get_submodule(owner)._parameters[attribute] = weights[path]
    for module in model.modules():
        vars(module).pop("forward", None)  # What the hooks left.
    return model.eval(), sorted(found["unexpected_keys"])


@contextlib.contextmanager
def _without_offloading_notice() -> Iterator[None]:
    """accelerate warns that the weights are on disk, which is what we ask for."""

    def is_news(record: logging.LogRecord) -> bool:
        return "offloaded to the disk" not in record.getMessage()

    logger = logging.getLogger("accelerate.big_modeling")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def merge_adapter(model: Any, adapter: str, scratch: Path) -> Any:
    """One layer at a time, and in float32: in bfloat16 a small change would be lost."""
    from peft import PeftConfig, PeftModel, load_peft_weights
    from peft.tuners.tuners_utils import BaseTunerLayer

    _make_room_for_tables(model, load_peft_weights(adapter, "cpu"))
    adapted = PeftModel(model, PeftConfig.from_pretrained(adapter))
    found = adapted.load_adapter(adapter, adapted.active_adapter, torch_device="cpu")
    if unmatched := sorted([*found.missing_keys, *found.unexpected_keys]):  # peft would go on without them.
        raise ToolError(f"{adapter} does not fit its base in {len(unmatched)} weights, such as {unmatched[0]}")
    scratch.mkdir(exist_ok=True)
    for path, layer in [(path, each) for path, each in adapted.named_modules() if isinstance(each, BaseTunerLayer)]:
        replace_tensors(layer.get_base_layer(), copy.deepcopy)
        layer.merge(safe_merge=True)
        weights: Any = layer.get_base_layer()._parameters
        for name in [name for name, weight in weights.items() if weight is not None]:
            save_file({name: weights[name].contiguous()}, file := scratch / f"{uuid.uuid4().hex}.safetensors")
            weights[name] = _stored(str(file), name)
        adapted.set_submodule(path, layer.get_base_layer())
    return adapted.merge_and_unload().eval().requires_grad_(False)


def _make_room_for_tables(model: Any, adapted: dict[str, torch.Tensor]) -> None:
    """An adapter may bring whole tables of tokens, and longer ones if it added tokens."""
    tables = torch.nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    paths = [path for path, module in model.named_modules() if module in tables]
    endings = tuple(f".{path}{part}.weight" for path in paths for part in ("", ".base_layer"))
    if lengths := [len(weight) for name, weight in adapted.items() if name.endswith(endings)]:
        replace_tensors(tables, copy.deepcopy)
        model.resize_token_embeddings(max(lengths), mean_resizing=False)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dim() != 2 or first.shape != second.shape:
        return torch.equal(first, second)
    return all(torch.equal(first[rows], second[rows]) for rows in row_blocks(first))


def _stored(file: str, name: str) -> torch.Tensor:
    """The file is opened for each read, since the pages of one that stayed mapped would count as this process's."""

    def read(rows: slice) -> torch.Tensor:
        with safe_open(file, "pt") as stored:
            return stored.get_tensor(name)[rows].float()

    with safe_open(file, "pt") as stored:
        weight = stored.get_tensor(name)
    if weight.dim() > 1 and weight.numel() >= _FEWEST_DEFERRED and weight.shape[1] > 1:
        return Deferred(weight.shape, read)
    return torch.nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False)
