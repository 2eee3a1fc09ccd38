"""Where the greatest element is, along an axis or in each window. Of equal ones it is the first."""

import math
from collections.abc import Mapping, Sequence

import torch

from xnnlower.backend.builder.elementwise import add, as_tensor, multiply, scaled, subtract, unary
from xnnlower.backend.builder.movement import gather, runs_of, static
from xnnlower.backend.builder.reductions import window_groups
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.errors import Unsupported
from xnnlower.backend.ir import nodes
from xnnlower.backend.ir.graph import Node
from xnnlower.backend.ir.kinds import FLOAT, Type, Virtual
from xnnlower.backend.ir.sizes import example, replaced
from xnnlower.serialization.graph import ArgMaxPooling, Datatype, Op

_MOST_SLICES = 1024


def first_greatest(x: Tensor, axis: int) -> Tensor:
    size, shape = static(x.shape[axis], "an index"), replaced(x.shape, axis, 1)
    if size == 1:
        return as_tensor(0).expand(shape)
    groups = window_groups(x, axis)
    source = nodes.unary(Virtual.ORDERED, x.stored(groups))
    window, kept = ArgMaxPooling(kernel_height=1, kernel_width=size), replaced(source.shape, 2, 1)
    indices = Node(Virtual.FIRST_GREATEST, (source,), kept, window, type=Type(Datatype.INT32))
    return Tensor.restored(nodes.convert(indices, FLOAT), groups, shape)


def greatest_in_windows(x: Tensor, windows: Mapping[int, Sequence[range]]) -> Tensor:
    """As an index into the last axes, flattened. `windows` has those of each of these axes."""
    if not all(window for each in windows.values() for window in each):
        raise Unsupported("a window lies wholly in the padding")
    sizes, first = x.shape, min(windows)
    taps = {axis: max(map(len, each)) for axis, each in windows.items()}
    for axis, each in windows.items():
        # Short windows repeat their last element, which can then never be the first greatest.
        elements = [window[min(tap, len(window) - 1)] for window in each for tap in range(taps[axis])]
        if len(runs_of(elements)) > _MOST_SLICES:
            raise Unsupported(f"the indices of its windows need more than {_MOST_SLICES} slices")
        x = gather(x, axis, elements)
    shape = (*sizes[:first], *map(len, windows.values()))
    x = x.reshape((*sizes[:first], *(n for axis, each in windows.items() for n in (len(each), taps[axis]))))
    x = x.permute([*range(first + 1, x.rank, 2), *range(first), *range(first, x.rank, 2)])
    rest = first_greatest(x.reshape((math.prod(taps.values()), *shape)), 0).squeeze(0)
    index, stride = as_tensor(0), 1
    for axis in sorted(windows, reverse=True):
        outer = unary(Op.Floor, multiply(add(rest, 0.5), 1 / taps[axis]))
        tap, rest = subtract(rest, scaled(outer, taps[axis])), outer
        starts = torch.tensor([window.start for window in windows[axis]]).view(-1, *[1] * (len(shape) - 1 - axis))
        place = add(scaled(tap, windows[axis][0].step), as_tensor(starts.float()))
        index, stride = add(scaled(place, stride), index), stride * example(sizes[axis])
    return index
