"""Holds random graphs against eager: on both runtimes, in both flows, with the passes on and off."""

import copy
import zlib

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from tests.differential.graphs import LARGEST_DYNAMIC, Graph
from tests.lowering import UNCHECKED, export, load_ours, load_stock, summarize
from xnnlower import XnnpackPartitioner

_MOST_INPUT_ELEMENTS = 30_000


class NotOurs(Exception):
    """torch or ExecuTorch fails on the graph without us."""


def uses_decomposed_flow(description):
    return zlib.crc32(repr(description.inputs).encode()) % 3 == 0


def is_dynamic(description):
    return any(spec.dynamic_axes for spec in description.inputs)


def _exported(descriptions):
    """Several graphs share one export, since most of its cost is fixed."""
    graphs = [Graph(description) for description in descriptions]

    def together(*inputs):
        remaining = iter(inputs)
        return [output for graph in graphs for output in graph(*(next(remaining) for _ in graph.example))]

    example = [x for graph in graphs for x in graph.example]
    try:
        program = export(together, example, [axes for graph in graphs for axes in graph.dynamic_shapes()])
    except Exception as error:
        raise NotOurs from error
    return program, graphs, [[graph.example for graph in graphs], *_other_sizes(program, graphs)]


def run_without_delegates(descriptions):
    _blame_executorch(*_exported(descriptions))


def judge(descriptions):
    """Raises on a fault."""
    program, graphs, samples = _exported(descriptions)
    partly = True
    try:
        edge = _to_edge(program, preserving=not uses_decomposed_flow(descriptions[0]))
    except Exception:
        _blame_executorch(program, graphs, samples)
        raise
    if [node.meta["val"].dtype for node in edge.exported_program().graph.output_node().args[0]] != [
        output.dtype for graph in graphs for output in graph(*graph.example)
    ]:
        raise NotOurs("ExecuTorch promotes a 0-d float16 tensor that meets a scalar")
    try:
        for optimize in (True, False):
            lowered = summarize(copy.deepcopy(edge).to_backend(XnnpackPartitioner(optimize=optimize)))
            partly = bool(lowered.outside) or not lowered.graphs
            _compare(load_stock(lowered.pte), graphs, samples)
            if not partly:
                _compare(load_ours(lowered.pte), graphs, samples)
    except Exception as error:
        _blame_decomposition(edge, graphs, samples)
        if partly and not _raised_by_us(error):
            if "error 0x12" in str(error) and _mixes_dim_orders(edge):
                raise NotOurs("ExecuTorch's own kernels want one dim order for their input and output") from error
            _blame_executorch(program, graphs, samples)
        raise


def _to_edge(program, preserving):
    """What either flow shows the partitioner, made once so that it can be lowered twice."""
    preserved = []
    if preserving:
        program = XnnpackPartitioner().transform_for_pre_decomposition(program)
        preserved, _ = XnnpackPartitioner().ops_to_not_decompose(program)
    return to_edge(program, compile_config=EdgeCompileConfig(**UNCHECKED, preserve_ops=preserved))


def _mixes_dim_orders(edge):
    calls = (node for node in edge.exported_program().graph.nodes if node.op == "call_function")
    nodes = (node for node in calls if "cumsum" in node.name or ("slice" in node.name and 0 in node.meta["val"].shape))
    return any(node.meta["val"].stride() != node.args[0].meta["val"].stride() for node in nodes)


def _raised_by_us(error):
    frame = error.__traceback__
    while frame:
        if frame.tb_frame.f_globals["__name__"].startswith(("xnnlower.backend", "xnnlower.partitioner")):
            return True
        frame = frame.tb_next
    return False


def _blame_decomposition(edge, graphs, samples):
    """torch's decompositions are not always true to eager, as for resizing by a factor that keeps the size."""
    try:
        _compare(edge.exported_program().module(), graphs, samples)
    except AssertionError as error:
        raise NotOurs from error


def _blame_executorch(program, graphs, samples):
    try:
        _compare(load_stock(_to_edge(program, preserving=False).to_executorch().buffer), graphs, samples)
    except Exception as error:
        raise NotOurs from error


def _other_sizes(program, graphs):
    """Inputs at both bounds and between them, where the program's guards allow."""
    names = program.graph_signature.user_inputs
    fakes = [node.meta["val"] for node in program.graph.nodes if node.name in names and node.op == "placeholder"]
    if not any(isinstance(size, torch.SymInt) for fake in fakes for size in fake.shape):
        return
    guarded = program.module()
    for wanted in (2, 11, 41, LARGEST_DYNAMIC):
        remaining, sample = iter(fakes), []
        for graph in graphs:
            own = [next(remaining) for _ in graph.example]
            sample.append(graph.inputs(lambda i, axis, own=own, wanted=wanted: _nearest(own[i].shape[axis], wanted)))
        if sum(x.numel() for inputs in sample for x in inputs) > _MOST_INPUT_ELEMENTS:
            continue
        try:
            guarded(*(x for inputs in sample for x in inputs))
            if all(y.isfinite().all() for graph, inputs in zip(graphs, sample, strict=True) for y in graph(*inputs)):
                yield sample
        except (RuntimeError, AssertionError, ValueError, IndexError):
            continue


def _nearest(size, wanted):
    if isinstance(size, int) or not size.node.expr.is_Symbol:
        return None
    bounds = size.node.shape_env.var_to_range[size.node.expr]
    return int(min(max(wanted, bounds.lower), bounds.upper))


def _compare(run, graphs, samples):
    for sample in samples:
        results = iter(run(*(x for inputs in sample for x in inputs)))
        for graph, inputs in zip(graphs, sample, strict=True):
            for expected, allowed in zip(graph(*inputs), graph.allowances(inputs), strict=True):
                torch.testing.assert_close(next(results), expected, rtol=0, atol=allowed)
