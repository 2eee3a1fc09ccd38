"""Holds random graphs against eager: on both runtimes, in both flows, with the passes on and off."""

import copy
import dataclasses
import itertools
import math

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tests.differential.graphs import LARGEST_DYNAMIC, Graph
from tests.lowering import UNCHECKED, export, load_ours, load_stock, peak, summarize
from xnnlower import XnnpackPartitioner

_MOST_INPUT_ELEMENTS = 30_000
# An element may be off by a share of its output's largest, and by a multiple of the most that it moves when disturbed.
_TOLERANCE, _MARGIN, _DISTURBED_RUNS = 1e-5, 2, 48


class NotOurs(Exception):
    """torch or ExecuTorch fails on the graph without us."""


class Sample:
    """One graph's inputs, with eager's outputs and how far each of their elements may be off."""

    def __init__(self, graph, inputs):
        self.inputs, self.expected = inputs, graph(*inputs)
        self._runs = itertools.islice(graph.disturbed_runs(inputs), _DISTURBED_RUNS)
        self._drifts = [torch.zeros(output.shape) for output in self.expected]

    def check(self, results):
        for number, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), f"output {number}"
            errors, least = _distance(result, expected), _TOLERANCE * peak(expected)
            # The allowance only grows with more runs, so most results need few of them or none.
            while (wrong := errors > (allowed := least + _MARGIN * self._drifts[number])).any():
                worst = (errors / allowed).argmax()
                assert self._run_again(), (
                    f"output {number} is not close in {wrong.sum()} of {wrong.numel()} elements: one is "
                    f"{result.flatten()[worst]:.7g} for {expected.flatten()[worst]:.7g}, "
                    f"and may be off by {allowed.flatten()[worst]:.3g}. The largest is {peak(expected):.3g}."
                )

    def _run_again(self):
        if (outputs := next(self._runs, None)) is not None:
            drifts = map(_distance, outputs, self.expected)
            self._drifts = list(map(torch.maximum, self._drifts, drifts))
        return outputs is not None


def _distance(result, expected):
    return (result.float() - expected.float()).abs().nan_to_num(math.inf, math.inf)


def _exported(batch):
    graphs = [Graph(description, batch.options) for description in batch.descriptions]

    def together(*inputs):
        remaining = iter(inputs)
        return [output for graph in graphs for output in graph(*(next(remaining) for _ in graph.example))]

    example = [x for graph in graphs for x in graph.example]
    try:
        with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
            program = export(together, example, [axes for graph in graphs for axes in graph.dynamic_shapes()])
    except Exception as error:
        raise NotOurs from error
    return program, [[Sample(graph, graph.example) for graph in graphs], *_other_sizes(program, graphs)]


def run_without_delegates(batch):
    """Raises NotOurs if that fails too. Complex numbers are ours to lower, so they are left out."""

    def real(description):
        steps = [("unchanged", *step[1:]) if step[0] == "spectrum" else step for step in description.steps]
        return dataclasses.replace(description, steps=tuple(steps))

    program, calls = _exported(batch.of(*map(real, batch.descriptions)))
    try:
        _compare(load_stock(_to_edge(program).to_executorch().buffer), calls)
    except Exception as error:
        raise NotOurs from error


def judge(batch):
    """Raises on a fault. In a batch of several graphs, that may still be one of ExecuTorch's."""
    options = dataclasses.asdict(batch.options)
    is_preserving, is_alone = options.pop("flow") == "transform", len(batch.descriptions) == 1
    settings = (True, False) if options.pop("also_without_passes") else (True,)
    program, calls = _exported(batch)
    try:
        edge = _to_edge(program, XnnpackPartitioner(**options) if is_preserving else None)
    except Exception as error:
        if is_alone and not _raised_by_us(error):
            run_without_delegates(batch)
        raise
    types = [node.meta["val"].dtype for node in edge.exported_program().graph.output_node().args[0]]
    if types != [output.dtype for sample in calls[0] for output in sample.expected]:
        raise NotOurs("ExecuTorch promotes a 0-d float16 tensor that meets a scalar")
    partly, outside = True, []
    try:
        for optimize in settings:
            lowered = summarize(copy.deepcopy(edge).to_backend(XnnpackPartitioner(optimize=optimize, **options)))
            partly, outside = bool(lowered.outside) or not lowered.graphs, lowered.outside
            _compare(load_stock(lowered.pte), calls)
            if not partly:
                _compare(load_ours(lowered.pte), calls)
    except Exception as error:
        # A test for NaN in one graph leaves another's sampling outside, so this may not show in either alone.
        if "error 0x12" in str(error) and "aten.grid_sampler_2d.default" in outside and _samples_channels_last(edge):
            raise NotOurs("ExecuTorch's own grid_sample refuses channels_last") from error
        if is_alone and not _raised_by_us(error):
            _blame_others(batch, edge, calls, error, partly)
        raise


def _to_edge(program, partitioner=None):
    """What either flow shows the partitioner, made once so that it can be lowered twice."""
    preserved = []
    if partitioner:
        program = partitioner.transform_for_pre_decomposition(program)
        preserved, _ = partitioner.ops_to_not_decompose(program)
    return to_edge(program, compile_config=EdgeCompileConfig(**UNCHECKED, preserve_ops=preserved))


def _blame_others(batch, edge, calls, error, partly):
    try:
        _compare(edge.exported_program().module(), calls)
    except AssertionError as own:
        # torch's decompositions are not always true to eager, as for resizing by a factor that keeps the size.
        if not any(name == "spectrum" for name, *_ in batch.descriptions[0].steps):
            raise NotOurs from own
    except RuntimeError as own:
        # Only in Python is it checked that a count is at least 1, which ExecuTorch has merely been told.
        if "Runtime assertion failed" not in str(own) and "a count lies outside" not in str(own):
            raise
    if partly:
        if "error 0x12" in str(error) and _mixes_dim_orders(edge):
            raise NotOurs("ExecuTorch's own kernels want one dim order for their input and output") from error
        run_without_delegates(batch)


def _mixes_dim_orders(edge):
    calls = (node for node in edge.exported_program().graph.nodes if node.op == "call_function")
    nodes = (
        node
        for node in calls
        if "cumsum" in node.name or ("slice" in node.name and guard_or_false(node.meta["val"].numel() == 0))
    )
    return any(node.meta["val"].stride() != node.args[0].meta["val"].stride() for node in nodes)


def _samples_channels_last(edge):
    nodes = (node for node in edge.exported_program().graph.nodes if "grid_sampler" in node.name)
    return any(not source.meta["val"].is_contiguous() for node in nodes for source in node.all_input_nodes)


def _raised_by_us(error):
    frame = error.__traceback__
    while frame:
        if frame.tb_frame.f_globals["__name__"].startswith(("xnnlower.backend", "xnnlower.partitioner")):
            return True
        frame = frame.tb_next
    return False


def _other_sizes(program, graphs):
    """Inputs at both bounds and between them, where the program's guards allow."""
    names = program.graph_signature.user_inputs
    fakes = [node.meta["val"] for node in program.graph.nodes if node.name in names and node.op == "placeholder"]
    if not any(isinstance(size, torch.SymInt) for fake in fakes for size in fake.shape):
        return
    guarded = program.module()
    for wanted in (2, 11, 41, LARGEST_DYNAMIC):
        remaining, inputs = iter(fakes), []
        for graph in graphs:
            own = [next(remaining) for _ in graph.example]
            inputs.append(graph.inputs(lambda i, axis, own=own, wanted=wanted: _nearest(own[i].shape[axis], wanted)))
        if any(sum(x.numel() for x in each) > _MOST_INPUT_ELEMENTS for each in inputs):
            continue
        try:
            guarded(*itertools.chain(*inputs))
            call = list(map(Sample, graphs, inputs))
        except (RuntimeError, AssertionError, ValueError, IndexError):
            continue
        if all(output.isfinite().all() for sample in call for output in sample.expected):
            yield call


def _nearest(size, wanted):
    if isinstance(size, int) or not size.node.expr.is_Symbol:
        return None
    bounds = size.node.shape_env.var_to_range[size.node.expr]
    return int(min(max(wanted, bounds.lower), bounds.upper))


def _compare(run, calls):
    """A call has one sample for each graph."""
    for call in calls:
        results = iter(run(*(x for sample in call for x in sample.inputs)))
        for sample in call:
            sample.check([next(results) for _ in sample.expected])
