"""The two steps into which a non-maximum suppression is respelled. They round as torchvision does.

Spelled with ATen's operators, they would take torch a minute to trace, since they lie in a loop.
"""

import math

import numpy as np
import torch

from xnnlower.backend.builder.elementwise import (
    add,
    as_tensor,
    clamp,
    divide,
    maximum,
    minimum,
    multiply,
    subtract,
)
from xnnlower.backend.builder.logic import is_positive
from xnnlower.backend.builder.movement import concatenate, narrow, static
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.reductions import mean
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.registry import Trait, lowers

MOST_CANDIDATES = 32_768
_GROUP = 31  # Boxes that are settled together. Each pass over them packs their square of overlaps anew.


def _eager_overlapped(boxes: torch.Tensor, others: torch.Tensor, threshold: float) -> torch.Tensor:
    scores = torch.tensor([1.0, 0.0])

    def suppresses(*pair: torch.Tensor) -> bool:
        return len(torch.ops.torchvision.nms(torch.stack(pair), scores, threshold)) == 1

    return torch.tensor([any(suppresses(other, box) for other in others) for box in boxes])


def _eager_survivors(boxes: torch.Tensor, is_free: torch.Tensor, threshold: float) -> torch.Tensor:
    free = is_free.nonzero().flatten()
    kept = torch.ops.torchvision.nms(boxes[free], -free.float(), threshold)
    return torch.zeros_like(is_free).index_fill(0, free[kept], True)


_LIBRARY = torch.library.Library("xnnlower", "FRAGMENT")
for _name, _second, _eager in (("overlapped", "others", _eager_overlapped), ("survivors", "is_free", _eager_survivors)):
    _LIBRARY.define(f"{_name}(Tensor boxes, Tensor {_second}, float threshold) -> Tensor")
    _LIBRARY.impl(_name, _eager, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"xnnlower::{_name}", lambda boxes, *_: boxes.new_empty(boxes.shape[0], dtype=torch.bool), lib=_LIBRARY
    )
OVERLAPPED, SURVIVORS = torch.ops.xnnlower.overlapped.default, torch.ops.xnnlower.survivors.default


@lowers(OVERLAPPED, traits=Trait.BOOL_RESULT)
def overlapped(boxes: Tensor, others: Tensor, threshold: float) -> Tensor:
    """For each box, whether any of the others suppresses it."""
    return is_positive(mean(_suppresses(others, boxes, threshold), [0])).squeeze(0)


@lowers(SURVIVORS, traits=Trait.BOOL_RESULT)
def survivors(boxes: Tensor, is_free: Tensor, threshold: float) -> Tensor:
    """The free boxes that no earlier survivor suppresses."""
    count, free, groups = static(boxes.shape[0], "a suppression"), is_free.unsqueeze(0), []
    suppresses = _suppresses(boxes, boxes, threshold)
    for start in range(0, count, _GROUP):
        size = min(_GROUP, count - start)
        rows, own = narrow(suppresses, 0, start, size), narrow(free, 1, start, size)
        kept = _settled(own, narrow(rows, 1, start, size), size)
        free = clamp(subtract(free, matmul(kept, rows)), 0, 1)
        groups.append(kept)
    return concatenate(groups, 1).squeeze(0)


def _settled(free: Tensor, suppresses: Tensor, size: int) -> Tensor:
    """Each pass frees a box again and takes away what earlier ones now suppress, which settles one more at least.

    A last column that stays 1 carries `free` through the product, so that a pass is that and a clamp.
    """
    one, later = as_tensor(torch.ones(1, 1)), as_tensor(-torch.ones(size, size).triu(1))
    state = concatenate([free, one], 1)
    step = concatenate([concatenate([multiply(suppresses, later), as_tensor(torch.zeros(size, 1))], 1), state], 0)
    for _ in range(size - 1):
        state = clamp(matmul(state, step), 0, 1)
    return narrow(state, 1, 0, size)


def _suppresses(rows: Tensor, columns: Tensor, threshold: float) -> Tensor:
    """Whether each pair's intersection over its union exceeds the threshold."""
    planes = (Tensor.of(boxes.permute((1, 0)).contiguous()) for boxes in (rows, columns))
    first, second = ([narrow(each, 0, i, 1) for i in range(4)] for each in planes)
    first = [coordinate.permute((1, 0)) for coordinate in first]
    width, height = (
        clamp(subtract(minimum(first[i + 2], second[i + 2]), maximum(first[i], second[i])), low=0) for i in (0, 1)
    )
    shared = multiply(width, height)
    areas = (multiply(subtract(box[2], box[0]), subtract(box[3], box[1])) for box in (first, second))
    union = subtract(add(*areas), shared)
    if threshold >= 0:  # Then 0 / 0 may as well be zero, which spares the repairs that a NaN needs.
        union = clamp(union, low=torch.finfo(torch.float32).tiny)
    # torchvision compares in double precision, where a float32 exceeds the threshold if it exceeds the one below.
    single = np.float32(threshold)
    below = np.nextafter(single, np.float32(-math.inf)) if float(single) > threshold else single
    return is_positive(subtract(divide(shared, union), float(below)))
