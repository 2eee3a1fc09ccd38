"""What quantization has done to a file: the accuracy of its outputs, and each layer's precision and loss."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx

from xnnlower.backend.ir.layers import MOST_DEPTHWISE_TAPS
from xnnlower.backend.reading.calls import module_of, operator_of
from xnnlower.judging.ceilings import LEAST_SQNR, ruin_warning
from xnnlower.pipeline.coverage import Explanation
from xnnlower.pipeline.preparing import Prepared
from xnnlower.pipeline.quantizing import QuantizedMethod, float_results, runtime_results
from xnnlower.quantization.graph.parts import AVERAGES, CARRIERS, Kind, Part
from xnnlower.quantization.measuring.accuracy import OutputAccuracy, decibels, output_accuracy
from xnnlower.quantization.searching.ladder import borders_of
from xnnlower.quantization.searching.losses import estimate_losses
from xnnlower.serialization.graph import WEIGHTED, Graph
from xnnlower.serialization.pte import read_pte, xnnpack_graphs
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.support.report import Progress

_PROBED_SAMPLES = 4
_ADVICE = "--quantize auto keeps such layers more precise."
_KEEP_CLASSES = (*CARRIERS, *AVERAGES, "softmax", "_softmax", "log_softmax", "_log_softmax", "sigmoid", "select")


@dataclasses.dataclass(frozen=True)
class LayerLoss:
    method: str
    name: str  # As the plan has it.
    kind: str
    asked: str
    precision: str  # What it runs in.
    reason: str  # Why that is not what was asked.
    sqnr: float | None  # In dB: what the outputs would keep if only this layer were quantized. An estimate.
    share: float | None  # Of the noise of all the method's layers.


@dataclasses.dataclass(frozen=True)
class Accuracy:
    samples: int
    origin: str  # Which samples: "held-out", "given", "calibration" or "example".
    outputs: list[OutputAccuracy]  # Empty if the file was not run.
    metric: dict[str, float]  # By method, the score of the user's metric.
    layers: list[LayerLoss]  # Those that lose most come first.
    plan: dict[str, Any]  # What `save_plan` writes.


def assess(
    prepared: Prepared,
    bundle: Bundle,
    explanation: Explanation | None,
    process: StockProcess | None,
    progress: Progress,
) -> tuple[Accuracy, list[str]]:
    """Also returns a warning for each method that quantizing has ruined. Without `process`, that is judged in eager."""
    quantized = prepared.quantized
    assert quantized is not None
    outputs, scores, layers, warnings = list[OutputAccuracy](), {}, list[LayerLoss](), []
    bar, file = quantized.request.bar, read_pte(bundle.pte)
    for name, method in quantized.methods.items():
        progress("Measuring accuracy")
        expected = float_results(method.quantizer.program, method.data.judged)
        # Samples of shared state can't be put into the file, so eager stands in for it.
        takes_samples = method.quantizer.program is prepared.models[name].program
        if process and takes_samples:
            results = runtime_results(process, bundle, name, method.program, method.data.judged)
        else:
            results = float_results(method.program, method.data.judged)
        measured = [
            output_accuracy(name, number, results, expected, has_classes)
            for number, has_classes in enumerate(_outputs_with_classes(method))
            if hasattr(expected[0][number], "shape")
        ]
        if process:
            outputs += measured
            if bar and (score := bar.judge(results, expected).metric) is not None:
                scores[name] = score
        worst = min(measured, key=lambda output: output.sqnr, default=None)
        is_ruined = worst is not None and worst.sqnr < LEAST_SQNR
        losses = _losses(method) if process or method.losses or is_ruined else {}
        layers += _layers(name, method, losses, dict(_widened(method, xnnpack_graphs(file.methods[name]), explanation)))
        if worst and is_ruined:
            culprits = [part.name for part in sorted(losses, key=lambda part: -losses[part])]
            advice = "Ask --quantize auto for a higher --min-sqnr." if bar else _ADVICE
            warnings.append(ruin_warning(f"output {worst.output} of {name}", worst.sqnr, culprits, advice))
    data = [method.data for method in quantized.methods.values()]
    layers.sort(key=lambda layer: -(layer.share or 0))
    samples = sum(len(each.judged) for each in data)
    return Accuracy(samples, data[0].origin, outputs, scores, layers, quantized.plan.as_json()), warnings


def _outputs_with_classes(method: QuantizedMethod) -> Iterator[bool]:
    """Scores come straight from a layer, where features come from a norm or a sum."""
    layers = {node for part in method.choices if part.is_layer for node in part.nodes}
    outputs: list[Any] = []
    fx.node.map_aggregate(method.quantizer.module.graph.output_node().args[0], outputs.append)
    for node in outputs:
        while isinstance(node, fx.Node) and operator_of(node) in _KEEP_CLASSES:
            node = node.all_input_nodes[0]
        yield node in layers


def _losses(method: QuantizedMethod) -> dict[Part, float]:
    """The rounding of a static tensor counts for the part that writes it, or else for the first that reads it."""
    quantizer, choices = method.quantizer, {part: x for part, x in method.choices.items() if x != "float32"}
    borders = borders_of([part for part, precision in choices.items() if precision == "static"])
    if (losses := method.losses) is None or not borders.keys() <= losses.of_tensors.keys():
        grids = quantizer.grids(quantizer.placement(choices).groups)
        options = {part: [precision] for part, precision in choices.items()}
        samples = method.data.judged[:_PROBED_SAMPLES]
        losses = estimate_losses(quantizer, options, {tensor: grids[tensor] for tensor in borders}, samples)
    totals = {part: losses.of_parts[part, precision] for part, precision in choices.items()}
    for tensor, border in borders.items():
        totals[border.parts[0]] += losses.of_tensors[tensor]
    return totals


def _layers(
    name: str, method: QuantizedMethod, losses: Mapping[Part, float], widened: Mapping[Part, str]
) -> Iterator[LayerLoss]:
    total = sum(filter(math.isfinite, losses.values()))
    for part, asked in method.asked.items():
        if part.kind is not Kind.JOIN or asked != "float32":
            reason = part.refusal(asked) or widened.get(part, "")
            loss = losses.get(part)
            sqnr, share = (None, None) if loss is None else (decibels(loss), min(loss / total, 1) if total else 0.0)
            yield LayerLoss(name, part.name, part.kind, asked, "float32" if reason else asked, reason, sqnr, share)


def _widened(
    method: QuantizedMethod, graphs: list[Graph], explanation: Explanation | None
) -> Iterator[tuple[Part, str]]:
    """The layers that were quantized, and that the file computes in float all the same, each with the reason."""
    integer_modules, float_filters = set(), collections.defaultdict(set)
    for graph in graphs:
        for node in (node for node in graph.nodes if node.op in WEIGHTED):
            source, weight = (graph.values[value] for value in node.inputs[:2])
            if source.quantization:
                integer_modules.add(graph.source_of(node).module)
            else:
                float_filters[graph.source_of(node).module].add(math.prod(weight.dims))
    refused = {
        node.module: group.reason for group in (explanation.refusals if explanation else ()) for node in group.nodes
    }
    for part, precision in method.choices.items():
        module = module_of(part.nodes[0])
        if not part.is_layer or precision.startswith("float"):
            continue
        if module in float_filters and (module not in integer_modules or part.weight.numel() in float_filters[module]):
            if part.kind is Kind.DEPTHWISE and part.weight[0].numel() > MOST_DEPTHWISE_TAPS:
                yield part, f"XNNPACK's depthwise kernels end at {MOST_DEPTHWISE_TAPS} taps"
            elif precision == "int4-groups":
                yield part, "XNNPACK has no kernel for groups of its size"
            else:
                yield part, "its scales or its bias are outside what XNNPACK's integer kernels take"
        elif module in refused and module not in integer_modules:
            yield part, f"it is not delegated: {refused[module]}"
