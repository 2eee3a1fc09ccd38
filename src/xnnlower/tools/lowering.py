"""`xnnlower lower`: from a model to a checked .pte file."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from rich.filesize import decimal as file_size

from xnnlower.judging.ceilings import asked_for
from xnnlower.judging.verdict import Verification, verify_prepared
from xnnlower.loading.models import ModelSource
from xnnlower.pipeline.coverage import Explanation
from xnnlower.pipeline.options import Contract, ModelOptions, Options
from xnnlower.pipeline.preparing import prepare
from xnnlower.serialization.memory import Memory
from xnnlower.stock.device import connected, raising_faults
from xnnlower.stock.process import StockProcess
from xnnlower.support.arrays import Inputs
from xnnlower.support.errors import CheckFailed, ToolError
from xnnlower.support.files import FilePath, check_writable, replacing
from xnnlower.support.report import Progress, Report, no_progress
from xnnlower.tools.pages import page

if TYPE_CHECKING:
    from xnnlower.judging.assessing import Accuracy

_MUCH_MEMORY = 500e6


@dataclasses.dataclass(frozen=True)
class Lowering(Report):
    path: str
    bytes: int
    quantize: str | None
    explanation: Explanation
    verification: Verification | None
    accuracy: "Accuracy | None" = None  # If anything was quantized.
    data: dict[str, int] = dataclasses.field(default_factory=dict)  # The size of each .ptd file, by its path.

    def to_html(self) -> str:
        """The report on quantization."""
        return page("accuracy.html", report=self, title=os.path.basename(self.path))


def lower(
    model: ModelSource,
    output: FilePath,
    inputs: Inputs = None,
    *,
    data: FilePath | None = None,
    tune: bool = False,
    device: FilePath | None = None,
    serial: str | None = None,
    check: bool = True,
    tolerance: float | None = None,
    save_plan: FilePath | None = None,
    html: FilePath | None = None,
    progress: Progress = no_progress,
    _contract: Contract | None = None,
    **given: Unpack[ModelOptions],
) -> Lowering:
    """Lower the model, check the result against eager, and only then replace `output`."""
    if data is not None and Path(data).suffix != ".ptd":
        raise ToolError(f"--data names the file to write the weights to, so {data} must end in .ptd")
    options = Options.of(given, data_tag=None if data is None else Path(data).stem, contract=_contract)

    def check_outputs(data_paths: Iterable[FilePath | None]) -> None:
        written = [path for path in (output, save_plan, html, *data_paths) if path is not None]
        for number, path in enumerate(written):
            # A plan that was read may be saved in its own place.
            plan = None if path is save_plan else given.get("plan")
            check_writable(path, [model, inputs, options.calibration, device, plan])
            if any(os.path.realpath(path) == os.path.realpath(other) for other in written[:number]):
                raise ToolError(f"can't write {path}: it is named for two outputs")

    check_outputs([data])
    if (save_plan, html) != (None, None) and not options.request:
        raise ToolError("--save-plan and --html report on quantization, so they need --quantize or --plan")
    if device is not None and not tune:
        raise ToolError("--device times the candidates of --tune, so it needs --tune")
    verification = accuracy = None
    warnings: list[str] = []
    with contextlib.ExitStack() as stack:
        phone = connected(device, serial, stack)
        process = stack.enter_context(StockProcess()) if check else None
        prepared = prepare(model, inputs, dataclasses.replace(options, tune=phone or tune), progress)
        progress("Lowering and tuning" if tune else "Lowering")
        with raising_faults(phone):
            bundle, explanation = prepared.lowered()
        if bundle is None or (check and explanation.missing_kernels):
            missing = ", ".join(explanation.missing_kernels)
            raise CheckFailed(f"{output} was not written: the runtime has no kernel for {missing}", explanation)
        data_paths = {name: _data_path(name, output, data) for name in bundle.data}
        check_outputs(data_paths.values())
        if data is not None and Path(data).name not in data_paths:
            prepared.notes.append(f"{data} was not written, since the model has no weight for it.")
        if process:
            verification = verify_prepared(prepared, bundle, asked_for(tolerance), process, progress)
        if verification and not verification.passed:
            problem = next(outcome.problem for outcome in verification.checks if outcome.problem)
            cause = "".join(f". {warning}" for warning in explanation.warnings[:1] if "runtime" in problem)
            raise CheckFailed(f"{output} was not written: {problem}{cause}", verification)
        if process and _contract:
            _contract.accept(bundle, process)
        if prepared.quantized:
            from xnnlower.judging.assessing import assess  # Slow to import.
            from xnnlower.judging.drawbacks import drawbacks

            accuracy, warnings = assess(prepared, bundle, explanation, process, progress)
            prepared.notes.extend(drawbacks(prepared, options, bundle))
    if options.max_memory and explanation.memory and explanation.memory.total > options.max_memory * 1e6:
        warnings.append(_over_the_limit(explanation.memory, options.max_memory))
    elif not options.max_memory and explanation.memory and explanation.memory.activations > _MUCH_MEMORY:
        prepared.notes.append("A phone may end an app that takes this much memory. --max-memory trades time for it.")
    files = {output: bundle.pte} | {data_paths[name]: content for name, content in bundle.data.items()}
    with contextlib.ExitStack() as drafts:  # None replaces its file before all are written.
        sizes = [drafts.enter_context(replacing(path)).write(cast(bytes, content)) for path, content in files.items()]
    apart = dict(zip(map(os.fspath, data_paths.values()), sizes[1:], strict=True))
    report = Lowering(
        os.fspath(output),
        sizes[0],
        options.quantize,
        explanation,
        verification,
        accuracy,
        apart,
        notes=prepared.notes,
        warnings=[*explanation.warnings, *warnings],
    )
    if accuracy and save_plan is not None:
        with replacing(save_plan) as file:
            file.write(json.dumps(accuracy.plan, indent=2).encode() + b"\n")
    if html is not None:
        with replacing(html) as file:
            file.write(report.to_html().encode(errors="replace"))
    return report


def _over_the_limit(memory: Memory, megabytes: float) -> str:
    if memory.weights > memory.activations:
        advice = f"Its weights alone take {file_size(memory.weights)}, which --quantize makes less."
    else:
        advice = (
            "Bands cannot split inputs, outputs, a dynamic axis, or a tensor that is averaged whole and read again."
        )
    return f"Running takes {file_size(memory.total)}, more than the {megabytes:g} MB of --max-memory. {advice}"


def _data_path(name: str, output: FilePath, data: FilePath | None) -> Path:
    if data is not None and Path(data).name == name:
        return Path(data)
    if Path(name).name != name:
        raise ToolError(f"the model's weights are tagged for {name}, which is not a plain file name")
    return Path(output).with_name(name)
