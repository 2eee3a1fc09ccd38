"""Lowers test models and holds them against eager, on the stock runtime as a phone has it, and on ours."""

import collections
import dataclasses
import operator
import tempfile
import warnings
from pathlib import Path

import ml_dtypes
import torch
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from torch.utils import _pytree as pytree

from xnnlower import XnnpackPartitioner, runtime
from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.serialization.blob import read_blob
from xnnlower.stock import runtime as stock_runtime

UNCHECKED = {"_check_ir_validity": False}


class Model(torch.nn.Module):
    """`function(*inputs)`, or `function(model, *inputs)` when the model has named parts: modules or buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            (self.add_module if isinstance(part, torch.nn.Module) else self.register_buffer)(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_parts else self.function(*inputs)


@dataclasses.dataclass
class Lowered:
    pte: bytes
    graphs: list  # One for each delegate.
    outside: list[str]
    report: list

    @property
    def ops(self):
        return collections.Counter(node.op.name for graph in self.graphs for node in graph.nodes)

    @property
    def whole_convolutions(self):
        """Those that still slide along both axes."""
        layers = (node for graph in self.graphs for node in graph.nodes if node.op.name == "Conv2d")
        return sum(layer.params.kernel_height > 1 and layer.params.kernel_width > 1 for layer in layers)

    def datatypes(self, op, position=0):
        """The types that nodes of this kind read at this input."""
        nodes = [(graph, node) for graph in self.graphs for node in graph.nodes if node.op.name == op]
        return {graph.values[node.inputs[position]].datatype.name for graph, node in nodes}


def summarize(edge, report=()):
    top = edge.exported_program().graph_module
    graphs, outside = [], []
    for node in all_nodes(top):
        if node.op == "get_attr" and hasattr(
            delegate := getattr(node.graph.owning_module, node.target), "processed_bytes"
        ):
            graphs.append(read_blob(delegate.processed_bytes))
        elif node.op == "call_function" and node.target is not operator.getitem:
            computes = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
            if computes and "call_delegate" not in node.target.__name__:
                outside.append(node.target.__name__)
    return Lowered(edge.to_executorch().buffer, graphs, outside, list(report))


def export(model, inputs, dynamic=None):
    model = model if isinstance(model, torch.nn.Module) else Model(model)
    if dynamic is not None and isinstance(model, Model):
        dynamic = (tuple(dynamic),)
    return torch.export.export(model, tuple(inputs), dynamic_shapes=dynamic)


def lower(program, flow="transform", partitioner=None, config=None, **options):
    partitioner = partitioner or XnnpackPartitioner(**options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "xnnlower delegated nothing")
        if flow == "transform":
            config = EdgeCompileConfig(**config or {})
            edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
        else:
            edge = to_edge(program, compile_config=EdgeCompileConfig(**UNCHECKED)).to_backend(partitioner)
    return summarize(edge, partitioner.report)


def load_stock(pte, method="forward"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        path.write_bytes(pte)
        return stock_runtime.load(path, method)


def load_ours(pte):
    model = runtime.load(pte)

    def array(tensor):
        return (
            tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    def tensor(array):
        is_bfloat = array.dtype == ml_dtypes.bfloat16
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_bfloat else torch.from_numpy(array)

    return lambda *inputs: [tensor(result) for result in model(*map(array, inputs))]


def peak(tensor):
    finite = tensor[tensor.isfinite()]
    return max(finite.double().abs().max().item(), 1e-6) if finite.numel() else 1.0


def assert_matches(results, expected, tolerance=1e-5):
    """The tolerance is a share of each output's largest finite value."""
    expected = pytree.tree_leaves(expected)
    assert len(results) == len(expected)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        allowed = tolerance * peak(wanted) if wanted.is_floating_point() else 0
        torch.testing.assert_close(
            result, wanted, rtol=0, atol=allowed, equal_nan=True, msg=lambda text, n=number: f"output {n}: {text}"
        )


def check(model, *inputs, dynamic=None, others=(), outside=(), delegates=1, tolerance=1e-5, **options):
    """Lower, assert what was delegated, and compare with eager at the example and at `others`.

    `outside` names the operators that must be left outside. None leaves that, or the count, to the caller.
    """
    lowered = lower(export(model, inputs, dynamic), **options)
    left = sorted({name.split(".")[-2:][0] for name in lowered.outside})
    assert outside is None or left == sorted(outside), (left, [refusal.reason for refusal in lowered.report])
    assert delegates is None or len(lowered.graphs) == delegates
    runners = [load_stock(lowered.pte)] + ([] if left else [load_ours(lowered.pte)])
    for sample in (inputs, *others):
        with torch.no_grad():
            expected = model(*(x.clone() for x in sample))
        for run in runners:
            assert_matches(run(*sample), expected, tolerance)
    return lowered


def each(*functions):
    """One model that applies every function to its inputs. An export costs about a second, whatever it holds."""
    return lambda *inputs: [function(*inputs) for function in functions]


def with_statistics(model):
    """Batch norms that are not the identity."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                if tensor is not None:
                    tensor.data.normal_()
            norm.running_var.uniform_(0.5, 2)
    return model.eval()


def quantized(model, inputs, per_channel=True, dynamic=False, qat=False, dynamic_shapes=None):
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(per_channel, is_qat=qat, is_dynamic=dynamic)
    prepare = quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e
    module = export(model.train(qat), inputs, dynamic_shapes).module()
    prepared = prepare(module, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    prepared(*inputs)
    return move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
