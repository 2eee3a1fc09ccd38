"""PyTorch's own samples for the operators that we claim: each is delegated and right, or declined for a known reason.

A spread of each operator's samples runs by default, and `--all-samples` runs up to 200.
"""

import functools

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.utils import _pytree as pytree

from tests.lowering import UNCHECKED, assert_matches, export, load_ours, load_stock, summarize
from xnnlower import XnnpackPartitioner

TORCH = """
abs add addmm amax amin any bmm cat ceil chunk clamp clone constant_pad_nd cos div eq exp expand expm1 flip floor
full_like ge gt index_select le log log10 log1p log2 log_softmax lt masked_fill matmul max maximum mean min minimum mm
mul narrow ne neg permute pow reciprocal repeat reshape roll rsqrt rsub select select_scatter sigmoid sign sin
slice_scatter softmax split_with_sizes sqrt squeeze stack std sub sum tanh trunc unbind unsqueeze var var_mean where
"""
FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu
gelu glu group_norm hardsigmoid hardswish hardtanh instance_norm interpolate layer_norm leaky_relu linear max_pool1d
max_pool2d max_pool3d mish normalize pad pixel_shuffle pixel_unshuffle prelu relu rms_norm
scaled_dot_product_attention silu softplus
"""
NAMES = [*TORCH.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]
SAMPLES = 4
# The only reasons for which a sample may be declined.
EXCUSES = {
    **dict.fromkeys(["clone", "reshape", "squeeze", "unsqueeze"], ("would only pass the tensor through",)),
    **dict.fromkeys(["narrow", "repeat", "split_with_sizes"], ("a tensor is empty",)),
    **dict.fromkeys(["softmax", "log_softmax"], ("torch.float64",)),
    "div": ("floor division",),
    "pow": ("no node for this operator",),  # Its samples all have tensor exponents.
}


@functools.cache
def op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


class Sample:
    """A call whose leading float tensors are the model's inputs. Other tensors are its constants."""

    def __init__(self, info, sample):
        self.function = info.op
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        if info.name == "narrow":
            # torch cannot export a start that is a tensor.
            self.leaves[1:] = map(int, self.leaves[1:])
        floats = [
            i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        ]
        self.positions = floats[:1] if info.name.startswith("nn.") and "attention" not in info.name else floats
        self.inputs = [self.leaves[i].clone(memory_format=torch.contiguous_format) for i in self.positions]
        self.is_random = sample.kwargs.get("dropout_p", 0) > 0
        self.mutates = (
            sample.kwargs.get("inplace")
            or sample.kwargs.get("training")
            or sample.kwargs.get("running_mean") is not None
        )

    def __call__(self, *inputs):
        given = dict(zip(self.positions, inputs, strict=True))
        args, kwargs = self.structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)])
        # Where there are indices too, only the values can be delegated.
        results = pytree.tree_leaves(self.function(*args, **kwargs))
        return [y for y in results if y.dtype != torch.int64]


def edge_of(samples):
    def model(*inputs):
        remaining = iter(inputs)
        return [y for sample in samples for y in sample(*(next(remaining) for _ in sample.inputs))]

    inputs = [x for sample in samples for x in sample.inputs]
    program = export(model, inputs)
    preserved, _ = XnnpackPartitioner().ops_to_not_decompose(program)
    return to_edge(program, compile_config=EdgeCompileConfig(**UNCHECKED, preserve_ops=preserved)), model, inputs


def without_declined(samples, edge, excuses):
    partitioner, program = XnnpackPartitioner(), edge.exported_program()
    partitioner.partition(program)
    assert [str(refusal) for refusal in partitioner.report if not any(text in refusal.reason for text in excuses)] == []
    tainted = {refusal.node for refusal in partitioner.report}
    for node in program.graph.nodes:
        node.meta.pop("delegation_tag", None)
        if any(source.name in tainted for source in node.all_input_nodes):
            tainted.add(node.name)
    outputs = iter(program.graph.output_node().args[0])
    return [sample for sample in samples if not tainted & {next(outputs).name for _ in sample(*sample.inputs)}]


def check_samples(samples, excuses):
    edge, model, inputs = edge_of(samples)
    delegated = without_declined(samples, edge, excuses)
    if len(delegated) < len(samples):
        return delegated and check_samples(delegated, ())
    lowered = summarize(edge.to_backend(XnnpackPartitioner()))
    assert not lowered.outside
    for run in (load_stock(lowered.pte), load_ours(lowered.pte)):
        assert_matches(run(*inputs), model(*inputs), 2e-5)


@pytest.mark.filterwarnings("ignore:xnnlower delegated nothing")
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, request):
    infos = [info for info in op_db() if info.name == name]
    samples = [Sample(info, sample) for info in infos for sample in info.sample_inputs("cpu", torch.float32)]
    samples = [s for s in samples if s.inputs and not (s.is_random or s.mutates) and all(x.numel() for x in s.inputs)]
    assert samples
    limit = 200 if request.config.getoption("--all-samples") else SAMPLES
    samples = samples[:: -(-len(samples) // limit)]
    for start in range(0, len(samples), 20):
        check_samples(samples[start : start + 20], EXCUSES.get(name, ()))
