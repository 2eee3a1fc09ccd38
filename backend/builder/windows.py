"""Sliding windows: pooling and convolution over one or two axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from xnnlower.backend.builder.movement import narrow, static, strided
from xnnlower.backend.builder.products import linear
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.layers import depthwise
from xnnlower.backend.ir.sizes import Size, Varying, largest, may_be_empty
from xnnlower.backend.ir.weights import Weights
from xnnlower.serialization.graph import Convolution, Op, Pooling


@dataclasses.dataclass(frozen=True)
class Slide:
    """A window's movement along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def positions(self, size: Size) -> Size:
        return (size + self.before + self.after - self.span) // self.stride + 1

    def but(self, **changes: int) -> Slide:
        return dataclasses.replace(self, **changes)


def window_fields(height: Slide, width: Slide) -> dict[str, Any]:
    return {
        "padding_top": height.before,
        "padding_bottom": height.after,
        "padding_left": width.before,
        "padding_right": width.after,
        "kernel_height": height.kernel,
        "kernel_width": width.kernel,
        "stride_height": height.stride,
        "stride_width": width.stride,
        "dilation_height": height.dilation if height.kernel > 1 else 1,
        "dilation_width": width.dilation if width.kernel > 1 else 1,
    }


def slides_of(window: Pooling | Convolution) -> tuple[Slide, Slide]:
    height = window.kernel_height, window.stride_height, window.dilation_height
    width = window.kernel_width, window.stride_width, window.dilation_width
    return Slide(*height, window.padding_top, window.padding_bottom), Slide(
        *width, window.padding_left, window.padding_right
    )


def image_groups(x: Tensor, axes: Sequence[int], channels: int | None) -> list[list[int]]:
    """NHWC with one or two `axes` as height and width. Other axes go to the batch, or stay inside with the channels."""
    order = x.memory_order()
    others = [axis for axis in order if axis not in axes and x.shape[axis] != 1]
    innermost = max(map(order.index, axes))
    inner = [axis for axis in others if axis == channels or order.index(axis) > innermost]
    batch = [axis for axis in others if axis not in inner]
    if len(axes) == 2:
        return [batch, [axes[0]], [axes[1]], inner]
    if not x.is_rigid and any(may_be_empty(x.shape[axis]) for axis in batch):  # No height may be.
        return [batch, [], [axes[0]], inner]
    # A 1-D window leaves the height unused, so the last batch axis goes there: [batch, channels, length] then needs no
    # reshape. With several dynamic axes none can be merged, so batch, height and channels must get one each.
    if x.is_rigid and (len(batch) > 2 or len(inner) > 1):
        *batch, last = batch + inner
        inner = [last]
    return [batch[:-1], batch[-1:], [axes[0]], inner]


def pool(op: Op, x: Tensor, slides: dict[int, Slide], channels: int | None = None) -> Tensor:
    """Pool over any number of axes, two at a time. Max and average pooling are separable, and DepthwiseConv2d sums."""
    axes = [axis for axis, slide in slides.items() if slide.but(dilation=1) != Slide()]
    while axes:
        now, axes = axes[-2:], axes[:-2]
        groups = image_groups(x, now, channels)
        height, width = [Slide(), *(slides[axis] for axis in now)][-2:]
        source, fields = x.stored(groups), window_fields(height, width)
        if op is Op.DepthwiseConv2d:
            ones = torch.ones(1, height.kernel, width.kernel, static(source.shape[3], "a sum along another axis"))
            node = depthwise(source, Weights(ones), **fields)
        else:
            node = nodes.make(op, source, params=Pooling(**fields))
        shape = tuple(slides[axis].positions(size) if axis in now else size for axis, size in enumerate(x.shape))
        x = Tensor.restored(node, groups, shape)
    return x


def stepped(x: Tensor, axis: int, start: int, count: Size, step: int) -> Tensor:
    """`count` elements, `step` apart. Pooling is the one node with a step that follows a dynamic size."""
    size = x.shape[axis]
    if step == 1 or count == 1 or isinstance(size, int):
        return strided(x, axis, start, count, step)
    spare = size - start - (count - 1) * step - 1
    dropped = 0 if isinstance(count, int) else spare.smallest if isinstance(spare, Varying) else spare
    rest = narrow(x, axis, start, size - start - max(dropped, 0) * (largest(spare) >= step))
    return narrow(pool(Op.MaxPooling2d, rest, {axis: Slide(stride=step)}), axis, 0, count)


def running_total(x: Tensor, axis: int) -> Tensor:
    """Each step adds the three elements before, and reaches four times as far back as the last."""
    others = [other for other in range(x.rank) if other != axis and isinstance(x.shape[other], int)]
    channels = max(others, key=lambda other: largest(x.shape[other]), default=None)
    order = x.memory_order()
    if any(other not in others for other in order[order.index(axis) + 1 :]):
        # A filter has a fixed number of channels, so other dynamic axes must lie outside.
        groups = [[other] for other in sorted(order, key=lambda other: (other in others, other == axis))]
        x = Tensor.restored(x.stored(groups), groups, x.shape)
    reach = 1
    while reach < largest(x.shape[axis]):
        x = pool(Op.DepthwiseConv2d, x, {axis: Slide(4, dilation=reach, before=3 * reach)}, channels)
        reach *= 4
    return x


def convolution_node(source: Node, filter: Node, height: Slide, width: Slide, groups: int) -> Node:
    """NHWC in and out, with the filter as [out, height, width, in of one group]."""
    outputs, _, _, inputs = (static(size, "the filter's shape") for size in filter.shape)
    params = Convolution(
        **window_fields(height, width),
        groups=groups,
        group_input_channels=inputs,
        group_output_channels=outputs // groups,
    )
    if inputs == 1 and groups > 1:
        return nodes.make(
            Op.DepthwiseConv2d, source, Tensor.of(filter).permute((3, 1, 2, 0)).contiguous(), params=params
        )
    return nodes.make(Op.Conv2d, source, filter, params=params)


def convolve(x: Tensor, weight: Tensor, height: Slide, width: Slide, groups: int) -> Tensor:
    """`x` is [batch..., channels, height, width], and `weight` is as ATen has it."""
    if groups == 1 and height.but(dilation=1) == width.but(dilation=1) == Slide():
        return linear(x.move_axis(-3, -1), weight.reshape(weight.shape[:2])).move_axis(-1, -3)
    layout = image_layout(x)
    node = convolution_node(x.stored(layout), weight.permute((0, 2, 3, 1)).contiguous(), height, width, groups)
    return Tensor.restored(node, layout, (*x.shape[:-3], node.shape[3], *node.shape[1:3]))


def deconvolve(x: Tensor, weight: Tensor, slides: Sequence[Slide], extra: Sequence[int], groups: int) -> Tensor:
    """The transposed convolution. `extra` rows and columns, fewer than the stride, are added at the far ends."""
    inputs, outputs, *kernel = (static(size, "the filter's shape") for size in weight.shape)
    filter = weight.reshape((groups, inputs // groups, outputs, *kernel)).stored([[0, 2], [3], [4], [1]])
    params = Convolution(
        **window_fields(*slides),
        groups=groups,
        group_input_channels=inputs // groups,
        group_output_channels=outputs,
        adjustment_height=extra[0],
        adjustment_width=extra[1],
    )
    layout = image_layout(x)
    node = nodes.make(Op.ConvTranspose2d, x.stored(layout), filter, params=params)
    return Tensor.restored(node, layout, (*x.shape[:-3], node.shape[3], *node.shape[1:3]))


def image_layout(x: Tensor) -> list[list[int]]:
    return [list(range(x.rank - 3)), [x.rank - 2], [x.rank - 1], [x.rank - 3]]
