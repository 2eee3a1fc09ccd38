import numpy as np
import pytest

from tests.runtime import programs
from tests.runtime.graph_cases import CASES, Case
from xnnlower.runtime import profile
from xnnlower.runtime.executor import Executor
from xnnlower.runtime.profiler import describe_operators
from xnnlower.serialization.graph import Bounds, Datatype, Op, PerTensor


def rows_of(case):
    with Executor(case.graph, case.named_data, profile=True) as executor:
        executor.run(case.inputs)
        return describe_operators(executor, [executor.operator_timings()])


@pytest.mark.parametrize("name", CASES)
def test_every_operator_finds_its_node(name):
    assert [row.name for row in rows_of(CASES[name]()) if not row.output_shapes and "Convert" not in row.name] == []


def test_operators_are_traced_through_xnnpacks_rewrites():
    assert [(row.op, row.module, row.flops) for row in rows_of(CASES["small_network"]())] == [
        ("Conv2d", "layer2", 2 * 144 * 36),
        ("Conv2d", "layer4", 2 * 144 * 4),
        ("Sigmoid", "layer6", 144),
        ("Add", "layer7", 144),
        ("Add", "layer7", 144),  # Its bounds.
        ("GlobalAvgPooling2d", "layer9", 144),
        ("StaticReshape", "layer11", 0),
        ("FullyConnected", "layer12", 2 * 10 * 2),
    ]


def test_alike_layers_stay_in_step_among_dead_and_fused_nodes():
    case = Case()
    x = case.input(case.normal(1, 2))
    weights = case.constant(case.normal(2, 2))
    surviving = []
    for layer in range(300):
        case.node(Op.FullyConnected, [x, weights], x.array)
        x = case.node(Op.FullyConnected, [x, weights], x.array)
        surviving.append(len(case.nodes))
        if layer % 3 == 0:
            x = case.node(Op.Tanh, [x], x.array)
            surviving += [len(case.nodes), len(case.nodes) + 1]
        x = case.node(Op.Clamp, [x], x.array, bounds=Bounds(0.0, 1.0))
    case.output(x)
    assert [row.module for row in rows_of(case)] == [f"layer{handle}" for handle in surviving]


def test_a_chain_that_became_a_lookup_table():
    case = Case()
    quantization = PerTensor(1 / 64, 0)
    x = case.input(case.integers(-9, 9, 8), quantization)
    x = case.node(Op.Convert, [x], x.array, datatype=Datatype.FP32)
    x = case.node(Op.Tanh, [x], x.array)
    case.output(case.node(Op.Convert, [x], x.array, datatype=Datatype.QINT8, quantization=quantization))
    assert [row.output_shapes for row in rows_of(case)] == [((8,),)]


@pytest.mark.parametrize(
    ("op", "flops"),
    [("Conv2d", 2 * 180 * 12), ("DepthwiseConv2d", 2 * 216 * 6), ("ConvTranspose2d", 2 * 160 * 18)],
)
def test_flops_of_convolutions(op, flops):
    assert rows_of(CASES[f"float_layer-{op}-float32-float32"]())[0].flops == flops


@pytest.mark.parametrize("by", programs.PARTITIONERS)
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_inputs_are_made_up(name, by):
    exported = programs.PROGRAMS[name](by)
    rows = profile(exported.pte, runs=2, data=exported.data)
    assert rows
    for row in rows:
        assert row.output_shapes
        assert row.gflops_per_second * row.milliseconds * 1e6 == pytest.approx(row.flops if row.milliseconds else 0)


def test_shapes_follow_the_inputs():
    pte = programs.dynamic_image().pte
    assert profile(pte, runs=1)[0].input_shapes[0] == (4, 3, 24, 6)
    assert profile(pte, [np.zeros((1, 3, 5, 6), np.float32)], runs=1)[0].input_shapes[0] == (1, 3, 5, 6)


def test_every_delegate_is_covered():
    rows = profile(programs.one_delegate_for_each_op().pte, runs=1)
    assert [row.name.split(" (")[0] for row in rows] == ["Fully Connected", "Multiply", "Sigmoid"]


def test_rows_name_the_users_module_and_line():
    heavy = [row for row in profile(programs.classifier("xnnlower").pte, runs=1) if "Conv" in row.name]
    assert [row.module for row in heavy] == ["stem", "depthwise"]
    assert all("conv" in row.op and "programs.py" in row.line for row in heavy)
