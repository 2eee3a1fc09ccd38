"""The stages from the visitors' graph to one that can be written, and the safety net under the optional ones."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from xnnlower.backend.analysis.needs import label
from xnnlower.backend.analysis.ranges import Ranges
from xnnlower.backend.context import Context
from xnnlower.backend.cpus import Feature
from xnnlower.backend.errors import warn_of_fault
from xnnlower.backend.facts import Need
from xnnlower.backend.ir.graph import Node, in_order
from xnnlower.backend.ir.kinds import Virtual
from xnnlower.backend.ir.nodes import has_true_shape
from xnnlower.backend.passes import guards
from xnnlower.backend.passes.choose.choosing import Measurer, is_wrongly_chosen, with_cheapest_layers
from xnnlower.backend.passes.choose.model import CostModel
from xnnlower.backend.passes.kernels import (
    bands,
    few_channels,
    i8mm,
    interleaving,
    output_tiles,
    padding,
    pooling,
    short_copies,
    special_shapes,
)
from xnnlower.backend.passes.legalize import lifetimes
from xnnlower.backend.passes.legalize.steps import legalized
from xnnlower.backend.passes.precision import centering, half, int8, mixed, narrowing
from xnnlower.backend.passes.rewriter import Readers, Rule, rewrite, rules_of, sweep_once
from xnnlower.backend.passes.simplify import (
    algebra,
    constant_folding,
    copies,
    input_scales,
    products,
    unread,
    weight_folding,
)
from xnnlower.backend.passes.split import activations, attention, convolutions, enlarging, groups, masks, shuffles
from xnnlower.backend.passes.variants import fastest_rules
from xnnlower.serialization.graph import Op

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Job:
    """One delegate's context, and what else is known of it."""

    context: Context
    inputs: Sequence[Node]  # Also those that nothing reads.
    needs: Sequence[Need]  # Of each output, by what reads it outside.
    shared_weights: Collection[int] = ()  # The addresses of weights that other delegates use too.
    measurer: Measurer | None = None

    @property
    def cost_model(self) -> CostModel:
        return CostModel(self.context.target.row, self.context.options.threads)


Run = Callable[[Sequence[Node], Job], list[Node]]


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    run: Run
    postcondition: str
    breaks_it: Callable[[Node], bool] | None
    is_optional: bool

    def checked(self, outputs: Sequence[Node], job: Job) -> list[Node]:
        results = self.run(outputs, job)
        assert [(x.shape, x.type) for x in results] == [(x.shape, x.type) for x in outputs], "an output has changed"
        for node in in_order(results):
            assert has_true_shape(node), f"XNNPACK would give {node} another shape"
            assert not (self.breaks_it and self.breaks_it(node)), (
                f"{node} breaks the postcondition: {self.postcondition}"
            )
        return results


STAGES: list[Stage] = []
_MOST_SLICED_AXES = 3
_SIMPLIFY = rules_of(constant_folding, algebra, copies, input_scales, weight_folding, products)


def _stage(breaks_it: Callable[[Node], bool] | None, is_optional: bool = True) -> Callable[[Run], Run]:
    """Adds a function as the next stage. Its docstring is the postcondition."""

    def add(run: Run) -> Run:
        STAGES.append(Stage(run.__name__, run, run.__doc__ or "", breaks_it, is_optional))
        return run

    return add


def _left_for(*expected: Rule) -> Callable[[Node], bool]:
    """Whether one of these rules, which must not depend on a value's readers, still has work in a node."""
    return lambda node: any(each.tried_on(node, Readers()) for each in expected)


@_stage(lambda node: node.op in (Virtual.UNREAD, Virtual.GATHER), is_optional=False)
def read(outputs: Sequence[Node], job: Job) -> list[Node]:
    """Constants hold their values, and indexing has become slices."""
    # Equal nodes merge first, so that later rules see how many readers a value really has.
    outputs = sweep_once(outputs, [constant_folding.read_constant])
    gathers = [short_copies.gather_columns_as_rows] * job.context.options.optimize
    outputs = sweep_once(outputs, [*gathers, *rules_of(constant_folding)])
    return constant_folding.mark_shared_filters(outputs, job.shared_weights)


@_stage(lambda node: node.op in (Op.ReciprocalSquareRoot, Virtual.ORDERED), is_optional=False)
def guard(outputs: Sequence[Node], job: Job) -> list[Node]:
    """No node can meet a NaN, an infinity or a huge value that XNNPACK would get wrong."""
    label(outputs, job.needs, ranges := Ranges())
    return guards.guarded(outputs, ranges)


@_stage(_left_for(constant_folding.fold_constant, algebra.drop_neutral_operand, copies.merge_reshapes))
def simplify(outputs: Sequence[Node], job: Job) -> list[Node]:
    """No arithmetic on constants, no neutral operand, and no reshape of a reshape."""
    outputs = rewrite(outputs, _SIMPLIFY)
    for _ in range(_MOST_SLICED_AXES):
        if not (fewer := unread.without_unread_parts(outputs)):
            break
        outputs = rewrite(fewer, _SIMPLIFY)
    return outputs


@_stage(mixed.is_too_coarse)
def precision(outputs: Sequence[Node], job: Job) -> list[Node]:
    """No node is to run in float16 if a reader would magnify the errors of its small elements."""
    if job.context.options.precision != "fp16":
        return list(outputs)
    return centering.without_second_means(mixed.in_mixed_precision(outputs, job.context.target))


@_stage(_left_for(*rules_of(convolutions)))
def split(outputs: Sequence[Node], job: Job) -> list[Node]:
    """No depthwise filter or patch convolution is left that smaller or plainer layers can replace."""
    outputs = masks.without_closed_blocks(shuffles.without_shuffles(outputs))
    blocks = fastest_rules(outputs, attention.pattern, attention.VARIANTS, job.measurer)
    for_neon = rules_of(activations) * job.context.target.has(Feature.NEON)
    # A matrix unit would speed up the products that these save, and not the sums that they add.
    fewer_products = rules_of(enlarging) * (not job.context.target.has(Feature.SME2))
    joining = groups.joining(job.cost_model.tile)
    return rewrite(outputs, [*_SIMPLIFY, *rules_of(convolutions), joining, *fewer_products, *blocks, *for_neon])


@_stage(is_wrongly_chosen)
def choose(outputs: Sequence[Node], job: Job) -> list[Node]:
    """Every heavy layer's lowerings were ranked, and none has one whose error a reader would magnify."""

    def finish(result: Node) -> Node:
        untuned = dataclasses.replace(job, measurer=None)
        return kernels(convert(_tidied([result]), untuned), untuned)[0]

    return _tidied(with_cheapest_layers(outputs, job.measurer or job.cost_model, finish))


@_stage(_left_for(half.run_in_half, narrowing.cancel_round_trip))
def convert(outputs: Sequence[Node], job: Job) -> list[Node]:
    """Every node that can run in float16 does, and no conversion is undone by the next."""
    fusing = algebra.fuse_clamp, weight_folding.fold_padding_into_convolution
    return rewrite(outputs, [*rules_of(constant_folding, narrowing, half, int8), *fusing])


@_stage(_left_for(special_shapes.average_last_axis_by_linear, special_shapes.softmax_of_two_by_sigmoid))
def kernels(outputs: Sequence[Node], job: Job) -> list[Node]:
    """No mean or softmax has a shape for which XNNPACK is slow."""
    target = job.context.target
    for_i8mm = rules_of(i8mm) * target.has(Feature.I8MM)
    has_narrow_tiles = target.has(Feature.NEON) and not target.has(Feature.SME2)
    filling = output_tiles.fill_last_neon_tile if has_narrow_tiles else output_tiles.avoid_narrow_kernel
    shapes = [*rules_of(special_shapes), filling, output_tiles.cut_channels_after_striding]
    outputs = rewrite(outputs, [*_SIMPLIFY, *shapes, *rules_of(short_copies, few_channels, pooling), *for_i8mm])
    # Only now, since a convolution may have taken the padding in.
    outputs = rewrite(outputs, [padding.pad_whole_rows, copies.merge_reshapes])
    if target.has(Feature.NEON) and not job.measurer:
        return rewrite(outputs, rules_of(interleaving))
    layouts = fastest_rules(outputs, interleaving.pattern, interleaving.VARIANTS, job.measurer)
    return rewrite(outputs, layouts) if layouts else outputs


@_stage(None)  # Whether bands pay is no property of one node.
def band(outputs: Sequence[Node], job: Job) -> list[Node]:
    """Large frames run band by band, where that saves time or memory."""
    return bands.in_bands(outputs, job.cost_model.price, job.context.options.max_memory)


@_stage(lifetimes.is_illegal, is_optional=False)
def legalize(outputs: Sequence[Node], job: Job) -> list[Node]:
    """Every node is one of XNNPACK's, and packs each constant that it reads."""
    outputs = sweep_once(
        guards.with_bounded_sigmoids(outputs),
        [guards.settle_through_bytes, *[algebra.fuse_clamp] * job.context.options.optimize],
    )
    return legalized(outputs, job.inputs, job.context)


def _tidied(outputs: Sequence[Node]) -> list[Node]:
    """Merges the slices and pads that a layer's alternatives make one axis at a time."""
    return rewrite(outputs, [copies.merge_reshapes, copies.merge_slices, copies.merge_pads])


def lowered(outputs: Sequence[Node], job: Job, write: Callable[[Sequence[Node]], Result]) -> Result:
    """`write` of the graph after the stages. If that fails, optional stages are left out until it does not."""
    optional = [stage.name for stage in STAGES if stage.is_optional]
    attempts = [[], *([name] for name in reversed(optional)), optional] if job.context.options.optimize else [optional]
    faults: list[Exception] = []
    for skipped in attempts:
        try:
            graph = outputs
            for stage in STAGES:
                graph = graph if stage.name in skipped else stage.checked(graph, job)
            result = write(graph)
        except Exception as error:
            faults.append(error)
            continue
        if faults:
            warn_of_fault(f"A delegate was lowered without {', '.join(skipped)}, and may be slower", faults[0])
        return result
    raise faults[0]
