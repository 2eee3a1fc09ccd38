"""PyTorch's OpInfo samples for the operators that we claim, and the share of them that is fully delegated.

python -m tests.differential.opinfo
"""

import collections
import functools
import logging
import warnings

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.utils import _pytree as pytree

from tests.lowering import UNCHECKED, export
from xnnlower import XnnpackPartitioner

TORCH = """
abs add addmm amax amin any argmax argmin bmm cat ceil chunk clamp clone constant_pad_nd cos cumsum div eq exp expand
expm1 flip floor full_like ge gt index_select isinf isnan le log log10 log1p log2 log_softmax lt masked_fill matmul max
maximum mean min minimum mm mul narrow ne neg permute pow reciprocal repeat reshape roll round rsqrt rsub select
select_scatter sigmoid sign sin slice_scatter softmax split_with_sizes sqrt squeeze stack std sub sum tanh trunc unbind
unfold unsqueeze var var_mean where
"""
FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu
gelu glu grid_sample group_norm hardsigmoid hardswish hardtanh instance_norm interpolate layer_norm leaky_relu linear
max_pool1d max_pool2d max_pool3d mish normalize pad pixel_shuffle pixel_unshuffle prelu relu rms_norm
scaled_dot_product_attention silu softplus
"""
NAMES = [*TORCH.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]
new_partitioner = functools.partial(XnnpackPartitioner, runtime="1.4.1")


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
        self.positions = (
            floats[:1] if info.name.startswith("nn.") and not info.name.endswith(("attention", "sample")) else floats
        )
        self.inputs = [self.leaves[i].clone(memory_format=torch.contiguous_format) for i in self.positions]
        trains = sample.kwargs.get("dropout_p", 0) > 0 or (
            sample.kwargs.get("inplace")
            or sample.kwargs.get("training")
            or sample.kwargs.get("running_mean") is not None
        )
        self.may_be_delegated = bool(self.inputs) and not trains and all(x.numel() for x in self.inputs)

    def __call__(self, *inputs):
        given = dict(zip(self.positions, inputs, strict=True))
        args, kwargs = self.structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)])
        return pytree.tree_leaves(self.function(*args, **kwargs))


def edge_of(samples):
    def model(*inputs):
        remaining = iter(inputs)
        return [y for sample in samples for y in sample(*(next(remaining) for _ in sample.inputs))]

    inputs = [x for sample in samples for x in sample.inputs]
    program = export(model, inputs)
    preserved, _ = new_partitioner().ops_to_not_decompose(program)
    return to_edge(program, compile_config=EdgeCompileConfig(**UNCHECKED, preserve_ops=preserved)), model, inputs


def samples_of(name):
    infos = [info for info in op_db() if info.name == name]
    return [Sample(info, sample) for info in infos for sample in info.sample_inputs("cpu", torch.float32)]


def refusals_of(samples, edge):
    """For each sample, why it is not fully delegated."""
    partitioner, program = new_partitioner(), edge.exported_program()
    partitioner.partition(program)
    reasons = collections.defaultdict(set, {refusal.node: {refusal.reason} for refusal in partitioner.report})
    for node in program.graph.nodes:
        node.meta.pop("delegation_tag", None)
        reasons[node.name].update(*(reasons[source.name] for source in node.all_input_nodes))
    outputs = iter(program.graph.output_node().args[0])
    return [set().union(*(reasons[next(outputs).name] for _ in sample(*sample.inputs))) for sample in samples]


def batches(samples):
    return (samples[start : start + 20] for start in range(0, len(samples), 20))


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = {}
    for name in NAMES:
        samples = samples_of(name)
        tried = batches([sample for sample in samples if sample.may_be_delegated])
        delegated = sum(not reasons for batch in tried for reasons in refusals_of(batch, edge_of(batch)[0]))
        counts[name] = delegated, len(samples)
        print(f"{name}: {delegated} of {len(samples)}", flush=True)
    delegated, total = map(sum, zip(*counts.values(), strict=True))
    mean = sum(part / whole for part, whole in counts.values()) / len(counts)
    print(f"{delegated} of {total} samples ({delegated / total:.1%}). The mean of {len(counts)} operators: {mean:.1%}.")


if __name__ == "__main__":
    main()
