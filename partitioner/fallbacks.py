"""Where the runtime has a kernel for a node that stays outside, but that kernel fails on it."""

from torch import fx

from xnnlower.backend.frontend.boundary import dim_order
from xnnlower.backend.reading.calls import operator_of, tensors_of
from xnnlower.partitioner.counted import counted_symbols, may_be_zero

_CONTIGUOUS_ONLY = (
    "amax amin max min var index index_put index_select scatter_add repeat tril diagonal_copy native_group_norm "
    "pixel_shuffle reflection_pad2d grid_sampler_2d"
)
_NOT_EMPTY = "amax amin any mean sum var var_mean"


def failure_of(node: fx.Node) -> str:
    """What the kernel fails on, or "" if nothing is known."""
    name, operands = operator_of(node), [x for source in node.all_input_nodes for x in tensors_of(source)]
    if not operands:
        return ""
    first = operands[0]
    if name == "convolution" and first.dim() == 5:
        return "a convolution in three dimensions"
    if (
        name in _CONTIGUOUS_ONLY.split()
        and first.dim() == 4
        and not counted_symbols(first)
        and dim_order(first) == [0, 2, 3, 1]
    ):
        return "a channels_last tensor"
    if name in _NOT_EMPTY.split() and any(map(may_be_zero, first.shape)):
        return "an empty tensor, which it gets whenever nothing is picked"
    return ""
