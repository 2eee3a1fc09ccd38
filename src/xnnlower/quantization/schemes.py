"""Quantizes an exported program: static int8, dynamic int8 or int4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from xnnlower.backend.reading.calls import name_of
from xnnlower.loading.models import Model
from xnnlower.loading.programs import as_tensors, export_like, flat_module, is_quantized
from xnnlower.quantization.calibration import calibration_samples
from xnnlower.quantization.int4 import quantize_to_int4
from xnnlower.quantization.linears import spell_products_as_linears
from xnnlower.support.errors import ToolError, failing_as
from xnnlower.support.report import Progress

SCHEMES = ("static", "dynamic", "int4")
# Attention masks hold -10000, -1e9 or -inf. On an 8-bit scale that reaches so far, every other value is zero.
_MASK_VALUE = -1e4


def quantized(model: Model, scheme: str, calibration: Any, notes: list[str], progress: Progress) -> ExportedProgram:
    if scheme not in SCHEMES:
        raise ToolError(f"quantize must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    if is_quantized(model.program):
        raise ToolError("the model is quantized already; leave out --quantize")
    samples = [model.arguments]
    if calibration is not None:
        samples = calibration_samples(model.program, calibration, notes)
    elif scheme == "static":
        notes.append("Calibrated on one set of inputs alone. Give real data with --calibration before you ship this.")
    progress(f"Quantizing, with {len(samples)} calibration sample(s)" if scheme == "static" else "Quantizing")
    with failing_as("quantizing failed"), torch.no_grad():
        module = flat_module(model.program)
        spell_products_as_linears(module)
        if scheme == "int4":
            quantize_to_int4(module)
        else:
            module = _quantize_to_int8(module, model.program, samples, is_dynamic=scheme == "dynamic")
        module.graph.eliminate_dead_code()
        module.recompile()
        program = export_like(model.program, module, model.arguments)
    if not is_quantized(program):
        layers = "linear layer" if scheme == "int4" else "linear layer or convolution"
        raise ToolError(f"the model has no float32 {layers} that {scheme} quantization applies to")
    return program


def _quantize_to_int8(
    module: fx.GraphModule, program: ExportedProgram, samples: Sequence[list[Any]], is_dynamic: bool
) -> fx.GraphModule:
    state = {name: buffer.clone() for name, buffer in module.named_buffers() if name in program.graph_signature.buffers}
    survey = _Survey(flat_module(program))
    for sample in samples:
        survey.run(*as_tensors(program, sample))
    quantizer = _Quantizer(survey.unquantizable)
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic))
    prepared = prepare_pt2e(module, quantizer)
    for sample in samples:
        prepared(*as_tensors(program, sample))
    # Calibration has advanced whatever state the model keeps.
    prepared.load_state_dict(state, strict=False)
    return convert_pt2e(prepared)


class _Survey(fx.Interpreter):
    """Runs the model to find the operators that read or write what 8 bits can't stand for: integers and masks."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.unquantizable: set[str] = set()

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        values = [result, *(self.env[source] for source in node.all_input_nodes)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        # No layer reads a mask, so large values there are data, such as raw audio.
        is_layer = name_of(node).startswith(("aten.linear", "aten.conv"))
        if any(tensor.dtype is not torch.float32 or (not is_layer and _holds_mask(tensor)) for tensor in tensors):
            self.unquantizable.add(node.name)
        return result


def _holds_mask(value: torch.Tensor) -> bool:
    return bool(((value <= _MASK_VALUE) | ~value.isfinite()).any())


class _Quantizer(XNNPACKQuantizer):
    def __init__(self, unquantizable: set[str]) -> None:
        super().__init__()
        self._unquantizable = unquantizable

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """The stock step makes a float tensor of every scalar, in index arithmetic too. Our backend needs none."""
        for node in model.graph.nodes:
            if node.op == "call_function" and node.name in self._unquantizable:
                # The annotators pass over a node that has an annotation, and an empty one quantizes nothing.
                node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(_annotated=True)
        return model
