"""The whole way on one screen: trace, quantize, lower, run and judge."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx

from xnnlower.backend.target import Target
from xnnlower.hub import texts
from xnnlower.hub.decoders import sessions
from xnnlower.hub.decoders.embeddings import mark_embeddings, sees_in_blocks
from xnnlower.hub.decoders.files import TOKENIZER_FILE, LanguageModel, tokenizer_folder
from xnnlower.hub.decoders.lowering import lower_decoder
from xnnlower.hub.decoders.quantizing import Calibration
from xnnlower.hub.decoders.recurrences import recur
from xnnlower.hub.decoders.resources import check_resources
from xnnlower.hub.decoders.seeing import Eyes, ImageTrial
from xnnlower.hub.decoders.tracing import stateful_nodes, trace
from xnnlower.hub.decoders.viewing import Viewing, trace_vision
from xnnlower.hub.decoders.vocabulary import fit_vocabulary
from xnnlower.hub.dependencies import require_for_tasks
from xnnlower.hub.pretrained import Pretrained
from xnnlower.hub.tokenizers import save_tokenizer
from xnnlower.judging.logits import Closeness, Reference, piece_ends
from xnnlower.partitioner.partitioner import XnnpackPartitioner
from xnnlower.quantization.graph.siblings import merge_sibling_linears
from xnnlower.quantization.searching.widths import Layer
from xnnlower.serialization.requirements import RECURRENCE_SINCE
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import ToolError
from xnnlower.support.files import FilePath, replacing
from xnnlower.support.report import Progress

_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Recipe:
    context: int
    bits: int | None
    calibration: FilePath | None
    partitioner: XnnpackPartitioner
    target: Target
    text_only: bool
    journal: Path  # A folder for the rounded layers, from which an export that was interrupted goes on.


@dataclasses.dataclass(frozen=True)
class Exported:
    form: LanguageModel
    layers: list[Layer]
    closeness: Closeness
    image_closeness: Closeness | None
    disagreement: str  # How the file differs from what its own weights should give, if it does.


def export(
    pretrained: Pretrained, recipe: Recipe, path: Path, process: StockProcess, notes: list[str], progress: Progress
) -> Exported:
    """Write the file and its tokenizer in a folder that is theirs alone, and try both in `process`."""
    tokenizer, context = pretrained.tokenizer, recipe.context
    calibration = Calibration.of(pretrained, recipe.bits, recipe.calibration, context, notes) if recipe.bits else None
    held_out = texts.held_out_sample(tokenizer, context)
    viewing = None if recipe.text_only else _viewing(pretrained, context, notes)
    pretrained = dataclasses.replace(pretrained, sees=viewing is not None)
    progress(check_resources(pretrained, recipe.bits, calibration.passes if calibration else 0, path.parent))
    ids = save_tokenizer(tokenizer, pretrained.embedded_tokens, tokenizer_folder(path), process, notes)

    model = pretrained.load(path.with_name("weights"), notes)
    progress("Tracing")
    try:
        samples = calibration.samples if calibration else []
        _check_vocabulary([held_out, *samples], model.get_input_embeddings().num_embeddings)
        module, logits, positions, eyes = _trace(model, recipe, held_out, viewing, notes)
    except ToolError as reason:
        raise ToolError(f"{pretrained.name} can't be served: {reason}") from reason
    # Where a chunk is as long as the context, the runner ends a chat there.
    chunk = min(_CHUNK, context - 1 if positions > context else context)
    ends = piece_ends(held_out.shape[1], chunk)
    rows, width = [end - 1 for end in ends], logits.shape[-1]
    usable = [token for token in ids if token < width]
    original = logits[0, rows][:, usable]
    end_tokens = pretrained.end_tokens(model.generation_config)
    form = LanguageModel(context, chunk, max(width, ids[-1] + 1), end_tokens, positions)
    del model, logits

    merge_sibling_linears(module)
    layers = []
    if calibration:
        layers = calibration.quantize(module, pretrained, recipe.journal, path.with_name("writer"), progress)
        layers += eyes.quantize(progress) if eyes else []
    progress("Computing the reference")
    reference, trial = Reference.of(module, held_out, rows, usable), eyes and ImageTrial.of(module, eyes, usable)
    fit_vocabulary(module, form, width, usable)
    with replacing(path) as file:
        file.writelines(lower_decoder(module, form, recipe.partitioner, progress, eyes))
    del module
    gc.collect()  # Graphs are cycles, and the check needs the memory of their weights.

    progress("Checking on ExecuTorch's runtime")
    got = torch.from_numpy(process.call("apply", sessions.logits_after, str(path), held_out[0].tolist(), ends))
    got, tokenizer_file = got[:, usable], str(tokenizer_folder(path) / TOKENIZER_FILE)
    fault = reference.disagreement(got) or process.call(
        "apply", sessions.fault_in_runner, str(path), tokenizer_file, form
    )
    image_closeness, image_fault = trial.result(path, form, process) if trial else (None, "")
    return Exported(form, layers, Closeness.of(got, original), image_closeness, fault or image_fault)


def _viewing(pretrained: Pretrained, context: int, notes: list[str]) -> Viewing | None:
    with _noting_blindness(notes):
        if processor := pretrained.processor():
            require_for_tasks("skimage")
            viewing = Viewing.of(processor, getattr(pretrained.config, "image_token_id", -1), context)
            pretrained.tokenizer.chat_template = processor.chat_template
            return viewing
    return None


def _trace(
    model: Any, recipe: Recipe, held_out: torch.Tensor, viewing: Viewing | None, notes: list[str]
) -> tuple[fx.GraphModule, torch.Tensor, int, Eyes | None]:
    """A model whose way with images can't be served is still served for text."""
    seen = None
    with _noting_blindness(notes):
        if viewing:
            seen = trace_vision(model, viewing)
            mark_embeddings(model)
    module, logits, positions = trace(model, recipe.context, held_out)
    _check_runtime(module, recipe.target)
    with _noting_blindness(notes):
        if viewing and seen:
            tower, features, answer = seen
            is_block = sees_in_blocks(module, viewing.inputs["input_ids"], features, viewing.places, answer)
            return module, logits, positions, Eyes(viewing, tower, features.shape[-1], is_block, answer)
    return module, logits, positions, None


@contextlib.contextmanager
def _noting_blindness(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except ToolError as reason:
        notes.append(f"The vision tower is left out, so the file takes no images: {reason}.")


def _check_vocabulary(samples: list[torch.Tensor], vocabulary: int) -> None:
    if (highest := max(int(sample.max()) for sample in samples)) >= vocabulary:
        raise ToolError(f"its tokenizer gives token {highest}, and its embedding has only {vocabulary}")


def _check_runtime(module: fx.GraphModule, target: Target) -> None:
    is_recurrent = any(node.target is recur for node in stateful_nodes(module))
    if is_recurrent and target.runtime and not target.has_runtime(RECURRENCE_SINCE):
        raise ToolError(f"its recurrent layers need an operator that ExecuTorch has from {RECURRENCE_SINCE} on")
