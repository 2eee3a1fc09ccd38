"""`xnnlower export`: from a pretrained model to a checked file that takes what an app has."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from xnnlower import tools
from xnnlower.hub.decoders.files import TOKENIZER_FILE, tokenizer_folder
from xnnlower.hub.dependencies import require_for_tasks
from xnnlower.hub.tasks import inputs as reading
from xnnlower.hub.tasks.forms import DECODER, Form, Medium, Task
from xnnlower.hub.tokenizers import check_folder
from xnnlower.judging.answers import Agreement
from xnnlower.loading.pte_files import borrowing_method
from xnnlower.pipeline.building import partitioners
from xnnlower.pipeline.options import Contract, ModelOptions, Options
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools.lowering import Lowering, lower
from xnnlower.tools.snippets import kotlin, swift

if TYPE_CHECKING:
    from xnnlower.hub.tasks.sources import Wishes
    from xnnlower.hub.tasks.wrapped import Wrapped
    from xnnlower.tools.llm_export import LlmExport

_FEWEST_FOR_AUTO, _CHECKED_SAMPLES = 8, 4
_SQNR_FOR_WORDS = 24.0  # In dB. One wrong token changes all that follow, so this is more than `lower` asks.
_DECODER_PRECISIONS = {None: "int4", "auto": "int4", "int4": "int4", "dynamic": "int8"}


@dataclasses.dataclass(frozen=True)
class Export(Report):
    path: str
    tokenizer: str | None  # A folder with a tokenizer.json.
    form: Form
    lowering: Lowering
    agreement: Agreement | None  # With transformers' answers. None if the file was not checked.
    kotlin: str
    swift: str


def export(
    model: FilePath,
    output: FilePath,
    inputs: Any = None,
    *,
    task: str | None = None,
    frame: tuple[int, int] | None = None,
    language: str | None = None,
    max_length: int | None = None,
    max_new_tokens: int | None = None,
    min_agreement: float | None = None,
    trust_remote_code: bool = False,
    progress: Progress = no_progress,
    **options: Any,
) -> Export | LlmExport:
    """Export a model from the hub or a folder, check its answers, and only then replace `output` and its tokenizer.

    `options` are those of `lower`. A decoder goes to `llm`.
    """
    if not isinstance(model, str | os.PathLike):
        raise ToolError(f"give the model's name or folder, not a {type(model).__name__}; `lower` takes a module")
    _check_numbers(frame, min_agreement, options)
    check_writable(output, [inputs, options.get("calibration")])
    check_folder(output, model)
    if tokenizer_folder(output).exists():
        check_writable(tokenizer_folder(output) / TOKENIZER_FILE, [])
    wanted = None if task is None else Task.named(task)
    require_for_tasks("transformers")
    progress(f"Opening {model}")
    from xnnlower.hub.configs import checked_name
    from xnnlower.hub.tasks.sources import Source, Wishes
    from xnnlower.hub.tasks.table import entry_for

    source, wishes = Source(checked_name(model), trust_remote_code), Wishes(frame, language, max_length, max_new_tokens)
    entry = entry_for(source, wanted)
    for name, value in vars(wishes).items():
        if value is not None and name not in entry.wishes:
            raise ToolError(f"{_flag(name)} does not apply to {source.name}, which is for {entry.task}")
    if entry.task is Task.GENERATION:
        given = options | {"inputs": inputs, "min_agreement": min_agreement}
        return _as_decoder(model, output, wishes, given, trust_remote_code=trust_remote_code, progress=progress)

    _check_options(options)
    medium, notes = entry.task.medium, list[str]()
    if medium is Medium.PHOTOGRAPH:
        require_for_tasks("torchvision", *["skimage"] * (inputs is None))
    checked = reading.built_in(medium) if inputs is None else reading.listed(inputs, medium, notes)
    calibration = options.pop("calibration", None)
    items = [] if calibration is None else reading.calibration_items(calibration, medium, notes)
    check_writable(output, [checked, items])
    if options.get("quantize") == "auto" and len(items) < _FEWEST_FOR_AUTO and medium is not Medium.RECORDING:
        raise ToolError(f"--quantize auto measures on real inputs: give at least {_FEWEST_FOR_AUTO} with --calibration")
    with torch.no_grad():
        wrapped = entry.wrapped(source, wishes)
    return _export(wrapped, output, checked, inputs is None, items, min_agreement, options, notes, progress)


def _export(
    wrapped: Wrapped,
    output: FilePath,
    checked: list[Any],
    is_built_in: bool,
    calibration: list[Any],
    min_agreement: float | None,
    options: dict[str, Any],
    notes: list[str],
    progress: Progress,
) -> Export:
    from xnnlower.hub.tasks.checking import TaskCheck
    from xnnlower.hub.tasks.exporting import Eager
    from xnnlower.hub.tasks.wrapped import EXACT_MODULES

    form, eager = wrapped.form, Eager(wrapped)

    def read(items: list[Any], notes: list[str]) -> list[reading.Given]:
        return [reading.read(item, form.task.medium, form.sample_rate, notes) for item in items]

    examples = [eager.comparable(x, crops=is_built_in) for x in read(checked, [] if is_built_in else notes)]
    if is_built_in:  # The user's own tell more. A search holds the last ones out.
        examples += [eager.comparable(x, crops=True) for x in read(calibration[-_CHECKED_SAMPLES:], [])]
    coarser = (options.get(name) for name in ("quantize", "plan", "embeddings", "precision"))
    is_rounded = any(value not in (None, "fp32", "float32") for value in coarser)
    check = TaskCheck(wrapped, examples, is_rounded, output)
    if options.get("check", True):
        progress("Asking transformers")
        check.ask_transformers()
    if calibration:
        progress("Reading the calibration data")
        samples = eager.samples(read(calibration, notes))
        options["calibration"] = samples.get("forward", samples)
    if min_agreement is not None:
        options |= {"metric": eager.metric(), "min_metric": min_agreement}
    elif options.get("quantize") == "auto" and form.max_new_tokens and not options.get("metric"):
        options["min_sqnr"] = _SQNR_FOR_WORDS if options.get("min_sqnr") is None else options["min_sqnr"]
    progress("Tracing")
    programs = eager.programs(examples[0])
    # The encoder's result is large, and the decoder is given it for every token.
    constants = {**form.constant_methods(), **({borrowing_method(DECODER): True} if DECODER in programs else {})}
    contract = Contract(constants, EXACT_MODULES, check)
    lowering = lower(programs, output, progress=progress, _contract=contract, **options)
    folder = None
    if wrapped.tokenizer:
        folder = tokenizer_folder(output)
        with failing_as(f"can't write in the folder {folder}"):
            folder.mkdir(exist_ok=True)
        with replacing(folder / TOKENIZER_FILE) as file:
            file.write(wrapped.tokenizer.to_str().encode())
    names = Path(output).name, [Path(path).name for path in lowering.data]
    return Export(
        os.fspath(output),
        os.fspath(folder) if folder else None,
        form,
        lowering,
        check.agreement,
        kotlin(form, *names),
        swift(form, *names),
        notes=list(dict.fromkeys([*notes, *wrapped.notes, *lowering.notes])),
        warnings=[*lowering.warnings, *check.warnings],
    )


def _flag(name: str) -> str:
    return "--no-check" if name == "check" else f"--{name.replace('_', '-')}"


def _check_numbers(frame: Any, min_agreement: float | None, options: Mapping[str, Any]) -> None:
    if frame is not None and not (len(frame) == 2 and all(isinstance(size, int) and size > 1 for size in frame)):
        raise ToolError(f"the frame must be a width and a height in pixels, not {frame!r}")
    if min_agreement is not None and not 0 < min_agreement <= 1:
        raise ToolError(f"--min-agreement is a share, from 0 to 1, not {min_agreement}")
    if min_agreement is not None and (options.get("quantize") != "auto" or options.get("metric")):
        raise ToolError("--min-agreement is the metric of --quantize auto, so it needs that, and takes no other")
    for name in {"method", "state"} & options.keys():
        raise ToolError(f"the task decides a file's methods and their state, so `export` takes no {name}")


def _check_options(options: Mapping[str, Any]) -> None:
    """Before the weights are fetched. `lower` would tell the same, but only after tracing."""
    given: Any = {name: value for name, value in options.items() if name in ModelOptions.__optional_keys__}
    partitioners(**Options.of(given).for_partitioner())
    for path in filter(None, map(options.get, ("data", "save_plan", "html"))):
        check_writable(path, [])


def _as_decoder(model: FilePath, output: FilePath, wishes: Wishes, options: dict[str, Any], **rest: Any) -> LlmExport:
    given = {name: value for name, value in options.items() if value is not None}
    if (precision := _DECODER_PRECISIONS.get(given.pop("quantize", None))) is None:
        raise ToolError(f"{model} is a language model, whose --quantize is int4 or dynamic; see `xnnlower llm`")
    for name in sorted(given.keys() - {"calibration", "target", "runtime"}):
        raise ToolError(f"{model} is a language model, which takes no {_flag(name)}; see `xnnlower llm`")
    if isinstance(given.get("calibration"), list):
        given["calibration"], *others = given["calibration"]
        if others:
            raise ToolError(f"{model} is a language model, which is calibrated on one file of text")
    return tools.llm(model, output, context=wishes.max_length, quantize=precision, **given, **rest)
