"""A layer with one input or output in each group fills a sliver of the kernel's tile. Zeros join its groups."""

import dataclasses
import math

import torch

from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import filter_of, with_filter
from xnnlower.backend.passes.rewriter import Readers, Rule, rule
from xnnlower.serialization.graph import Op

_CALL = 32  # Calling the kernel for a tile takes as long as this many of its steps.


def joining(tile: int) -> Rule:
    """For kernels that compute this many outputs side by side."""

    @rule(Op.ConvTranspose2d, Op.Conv2d, breaks=Need.CONFINED)
    def join_groups(node: Node, readers: Readers) -> Node | None:
        window, filter = node.params, filter_of(node)
        inputs, outputs = window.group_input_channels, window.group_output_channels
        is_transposed = node.op is Op.ConvTranspose2d
        if (outputs if is_transposed else inputs) > 1 or filter.scales is not None or filter.shared:
            return None
        steps = inputs * window.taps / (window.stride_height * window.stride_width if is_transposed else 1)
        divisors = (count for count in range(1, window.groups + 1) if window.groups % count == 0)
        count = min(divisors, key=lambda count: math.ceil(count * outputs / tile) * (count * steps + _CALL) / count)
        if count == 1:
            return None

        def joined(values: torch.Tensor) -> torch.Tensor:
            blocks = values.reshape(-1, count, outputs, *values.shape[1:3], 1, inputs)
            is_own = torch.eye(count, dtype=torch.bool).view(count, 1, 1, 1, count, 1)
            return torch.where(is_own, blocks, 0).reshape(*values.shape[:3], count * inputs)

        sizes = {"group_input_channels": count * inputs, "group_output_channels": count * outputs}
        params = dataclasses.replace(window, groups=window.groups // count, **sizes)
        return with_filter(node.but(params=params), filter.moved(joined))

    return join_groups
