"""`xnnlower llm`: from a Hugging Face decoder to a checked file for ExecuTorch's LLM runner."""

import dataclasses
import os
import shutil
from pathlib import Path

from xnnlower.backend.target import Target
from xnnlower.hub.decoders.files import LanguageModel, tokenizer_folder
from xnnlower.hub.dependencies import require_attention_kernels, require_for_decoders
from xnnlower.hub.tokenizers import check_folder, install_tokenizer
from xnnlower.judging.ceilings import LEAST_SQNR, ruin_warning
from xnnlower.judging.logits import Closeness
from xnnlower.pipeline.building import partitioners
from xnnlower.quantization.searching.widths import Layer
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import Requirements, requirements_of
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import CheckFailed, ToolError
from xnnlower.support.files import FilePath, check_writable, draft_folder, replacing
from xnnlower.support.report import Progress, Report, no_progress

_BITS = {"int4": 4, "int8": 8, "none": None}


@dataclasses.dataclass(frozen=True)
class LlmExport(Report):
    path: str
    tokenizer: str  # A folder. The runner takes the tokenizer.json in it.
    bytes: int
    quantize: str
    model: LanguageModel
    delegates: int
    requirements: Requirements
    layers: list[Layer]  # Empty in float32.
    closeness: Closeness  # To the original in float32, on text that calibration did not see.
    image_closeness: Closeness | None = None  # The same after a photograph, if the file takes images.


def llm(
    model: FilePath,
    output: FilePath,
    *,
    context: int | None = None,
    quantize: str = "int4",
    calibration: FilePath | None = None,
    target: str = "any",
    runtime: str | None = None,
    text_only: bool = False,
    trust_remote_code: bool = False,
    progress: Progress = no_progress,
) -> LlmExport:
    """Export a model from the hub or a folder, run the result, and only then replace `output` and its tokenizer."""
    if not isinstance(model, str | os.PathLike):
        raise ToolError(
            f"give the model's name or folder, not a {type(model).__name__}; save_pretrained makes a folder"
        )
    if quantize not in _BITS:
        raise ToolError(f"quantize must be one of {', '.join(_BITS)}, not {quantize!r}")
    if calibration is not None and not _BITS[quantize]:
        raise ToolError("calibration text is used only when quantizing")
    check_writable(output, [calibration])
    check_folder(output, model)
    partitioner = partitioners(target=target, runtime=runtime)()
    require_for_decoders("transformers", "accelerate", "peft")
    notes: list[str] = []
    goal, journal = Target.of(target, runtime), Path(output).with_name(f".{Path(output).name}.resume")

    # Beside the output, since the system's temporary folder may be too small for it.
    with StockProcess() as process, draft_folder(Path(output).parent) as drafts:
        progress("Loading the model")
        require_attention_kernels()
        from xnnlower.hub.decoders.exporting import Recipe, export
        from xnnlower.hub.pretrained import Pretrained

        pretrained, draft = Pretrained.open(model, trust_remote_code), Path(drafts, "model.pte").absolute()
        recipe = Recipe(
            pretrained.context(context, notes), _BITS[quantize], calibration, partitioner, goal, text_only, journal
        )
        result = export(pretrained, recipe, draft, process, notes, progress)
        shutil.rmtree(journal, ignore_errors=True)
        if result.disagreement:
            raise CheckFailed(f"{output} was not written: {result.disagreement}", Report(notes=notes))
        with replacing(output) as file, draft.open("rb") as checked:
            shutil.copyfileobj(checked, file)
            install_tokenizer(tokenizer_folder(draft), tokenizer_folder(output))
    program = read_pte(output)
    return LlmExport(
        path=os.fspath(output),
        tokenizer=os.fspath(tokenizer_folder(output)),
        bytes=os.path.getsize(output),
        quantize=quantize,
        model=result.form,
        delegates=len(program.methods["forward"].delegate_calls),
        requirements=requirements_of(program),
        layers=result.layers,
        closeness=result.closeness,
        image_closeness=result.image_closeness,
        notes=notes,
        warnings=_warnings(result.closeness, result.layers, goal),
    )


def _warnings(closeness: Closeness, layers: list[Layer], target: Target) -> list[str]:
    warnings = []
    if target.cpu == "armv8":
        warnings.append("ExecuTorch's cache kernels need armv8.2 with dot products, and crash on an older Arm CPU.")
    if layers and closeness.decibels < LEAST_SQNR:
        worst = [layer.module for layer in sorted(layers, key=lambda layer: layer.decibels)]
        warnings.append(ruin_warning("the logits", closeness.decibels, worst, "Try --quantize int8, or none."))
    return warnings
