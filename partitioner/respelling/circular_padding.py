"""Circular padding of a tensor with dynamic sizes. torch's own fills an empty one, whose size ExecuTorch would fix."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from xnnlower.backend.operators.registry import aten
from xnnlower.backend.reading.calls import arguments_of, value_of
from xnnlower.partitioner.respelling.editing import Substitution, spell_as


def _wraps_around(node: fx.Node) -> bool:
    if node.target is not aten.pad.default or not has_free_symbols(value_of(node)):
        return False
    given = arguments_of(node)
    return given["mode"] == "circular" and all(isinstance(amount, int) for amount in given["pad"])


def _wrapped(x: Tensor, amounts: Sequence[int]) -> Tensor:
    """A negative amount crops, before anything is wrapped."""
    for axis, before, after in zip(reversed(range(x.dim())), amounts[::2], amounts[1::2], strict=False):
        x = aten.slice(x, axis, max(-before, 0), after if after < 0 else None)
        head = [aten.slice(x, axis, -before)] if before > 0 else []
        tail = [aten.slice(x, axis, 0, after)] if after > 0 else []
        x = torch.cat([*head, x, *tail], axis)
    return x


SUBSTITUTION = Substitution(_wraps_around, lambda node: spell_as(node, _wrapped, *node.args[:2]))
