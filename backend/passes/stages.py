"""The order of the passes, from the visitors' graph to one that can be written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xnnlower.backend.ir.graph import Node
from xnnlower.backend.passes.kernels import short_copies
from xnnlower.backend.passes.kernels import special_shapes as kernels
from xnnlower.backend.passes.kernels.attention import attend_in_blocks
from xnnlower.backend.passes.legalize import rules as legalization
from xnnlower.backend.passes.legalize.lifetimes import make_constants_at_run_time
from xnnlower.backend.passes.precision import half, int8, narrowing
from xnnlower.backend.passes.rewriter import rewrite
from xnnlower.backend.passes.simplify import algebra, constant_folding, copies, weight_folding

Pass = Callable[[Sequence[Node]], list[Node]]

SIMPLIFY = [*constant_folding.RULES, *algebra.RULES, *copies.RULES, *weight_folding.RULES]
_NARROW = [
    *constant_folding.RULES,
    *narrowing.RULES,
    *half.RULES,
    *int8.RULES,
    algebra.fuse_clamp,
    weight_folding.fold_padding_into_convolution,
]


def run_passes(
    outputs: Sequence[Node], inputs: Sequence[Node], optimize: bool, tune: Pass | None, shared: Iterable[int]
) -> list[Node]:
    # Equal nodes merge first, so that the rules see how many readers a value really has.
    outputs = rewrite(outputs, [constant_folding.read_constant], sweeps=1)
    outputs = rewrite(outputs, [short_copies.gather_columns_as_rows] * optimize + constant_folding.RULES, sweeps=1)
    if optimize:
        outputs = constant_folding.mark_shared_filters(outputs, shared)
        outputs = rewrite(outputs, SIMPLIFY)
        outputs = rewrite(outputs, [*SIMPLIFY, *kernels.EARLY_RULES, attend_in_blocks])
        outputs = rewrite(outputs, _NARROW)
        outputs = rewrite(outputs, [*SIMPLIFY, *kernels.LATE_RULES, *short_copies.LATE_RULES])
        # Alone, since splitting a sliced linear would undo it.
        outputs = rewrite(outputs, [kernels.avoid_narrow_kernel], sweeps=1)
    return finish(tune(outputs) if tune else outputs, inputs)


def tidy(outputs: Sequence[Node]) -> list[Node]:
    """Merges the slices and pads that tuning's candidates make one axis at a time."""
    return rewrite(outputs, [copies.merge_reshapes, copies.merge_slices, copies.merge_pads])


def finish(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The passes that every graph needs."""
    outputs = rewrite(outputs, [*constant_folding.RULES, *legalization.RULES])
    return rewrite(make_constants_at_run_time(outputs, inputs), [], sweeps=1)
