"""An estimate of each operator's arithmetic, at the example's sizes. A multiply-add counts as two."""

from __future__ import annotations

import math

from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.calls import arguments_of, target_of, tensors_of


def flops_of(node: fx.Node) -> int:
    target = target_of(node)
    if target is None or has_trait(node, Trait.MOVES | Trait.VIEW):
        return 0
    arguments, name = arguments_of(node), target.overloadpacket.__name__
    results = math.prod(_shape(node))
    if name in ("linear", "mm", "bmm", "matmul", "addmm"):
        return 2 * results * _shape(arguments["mat1" if name == "addmm" else "x"])[-1]
    if name.startswith("conv") and "weight" in arguments:
        is_transposed = arguments.get("transposed") or "transpose" in name
        positions = math.prod(_shape(arguments["x"])) if is_transposed else results
        return 2 * positions * math.prod(_shape(arguments["weight"])[1:])
    if name == "scaled_dot_product_attention":
        return 2 * (math.prod(_shape(arguments["query"])) + results) * _shape(arguments["key"])[-2]
    if name in ("embedding", "index", "index_select", "gather"):
        return 0
    # Anything else does about one operation for each element that it reads or writes.
    return max(results, math.prod(_shape(arguments["x"])) if isinstance(arguments.get("x"), fx.Node) else 0)


def _shape(node: fx.Node) -> list[int]:
    return [optimization_hint(size, fallback=1) for tensor in tensors_of(node)[:1] for size in tensor.shape]
