from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.graph_cases import CASES, Case
from xnnlower.runtime import InputError
from xnnlower.runtime.executor import Executor
from xnnlower.serialization.errors import FormatError
from xnnlower.serialization.graph import SAME_PADDING, Op, Pad, PerTensor, Pooling


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_results_match_numpy(name, threads):
    case = CASES[name]()
    named_data = {key: memoryview(bytearray(data + bytes(256)))[: len(data)] for key, data in case.named_data.items()}
    with Executor(case.graph, named_data, threads) as executor:
        # Whatever was packed or copied must not depend on these bytes any more.
        for view in named_data.values():
            view[:] = b"\xff" * len(view)
        case.assert_matches(executor.run(case.inputs))


def test_shapes_grow_shrink_and_return():
    case = CASES["movement-float32"]()
    with Executor(case.graph, {}) as executor:
        for shape in [(2, 3, 4), (9, 6, 50), (1, 3, 3), (9, 6, 50), (0, 3, 4), (2, 3, 4)]:
            x = case.normal(*shape)
            reshaped, sliced, *_ = executor.run([x])
            np.testing.assert_array_equal(reshaped, x.transpose(2, 0, 1).reshape(-1, 3))
            np.testing.assert_array_equal(sliced, x[:, 1:, 1:3])


def test_any_memory_layout_is_accepted():
    case = CASES["movement-float32"]()
    (x,) = case.inputs
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    with Executor(case.graph, {}) as executor:
        for view in (np.asfortranarray(x), x[::-1].copy()[::-1], x.repeat(2, 2)[..., ::2], unaligned):
            case.assert_matches(executor.run([view]))


def test_a_later_run_leaves_earlier_results_alone():
    case = CASES["small_network"]()
    with Executor(case.graph, case.named_data) as executor:
        results = executor.run(case.inputs)
        executor.run([-case.inputs[0]])
    case.assert_matches(results)


def test_unused_and_fixed_inputs_are_left_out():
    case = CASES["binary-float32"]()
    x, y = case.graph.inputs.values()
    outputs = {position + 2: value_id for position, value_id in case.graph.outputs.items()}
    graph = replace(case.graph, inputs={1: x, 3: y}, outputs=outputs)
    with Executor(graph, {}, fixed_inputs={1: case.inputs[0]}) as executor:
        case.assert_matches(executor.run(case.inputs[1:]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes 1 inputs, and got 0"),
        ([np.zeros((1, 6, 6, 4))], "must be float32, not float64"),
        ([np.zeros((6, 6, 4), np.float32)], "must have rank 4"),
        ([np.zeros((1, 6, 6, 5), np.float32)], "needs 4 input channels"),
    ],
)
def test_a_wrong_input_is_named_and_does_no_harm(inputs, message):
    case = CASES["small_network"]()
    with Executor(case.graph, case.named_data) as executor:
        with pytest.raises(InputError, match=message):
            executor.run(inputs)
        case.assert_matches(executor.run(case.inputs))


def test_missing_or_short_weights():
    case = CASES["small_network"]()
    with pytest.raises(FormatError, match="'weights0' are missing"):
        Executor(case.graph, {})
    with pytest.raises(FormatError, match="'weights0' have 3 bytes"):
        Executor(case.graph, case.named_data | {"weights0": b"abc"})


def test_what_only_xnnpack_refuses_is_a_format_error():
    case = CASES["static_quantized_layer-FullyConnected-QINT8"]()
    (result,) = case.graph.outputs.values()
    case.values[result] = replace(case.values[result], quantization=PerTensor(1e-9, 0))
    with pytest.raises(FormatError, match="XNNPACK refuses"):
        Executor(case.graph, case.named_data)


@pytest.mark.parametrize(
    ("op", "params", "flags", "message"),
    [
        (Op.StaticConstantPad, Pad((0, 2**24, 0, 0), (0, 0, 0, 0), 0.0), 0, "would grow to"),
        (Op.MaxPooling2d, Pooling(kernel_height=2**23), SAME_PADDING, "8388608x1 window"),
        (Op.MaxPooling2d, Pooling(kernel_width=2, dilation_width=2, padding_left=2**16), 0, "far more padding"),
    ],
)
def test_a_damaged_size_is_refused_before_it_is_allocated(op, params, flags, message):
    case = Case()
    x = case.input(case.normal(1, 4, 4, 2))
    case.output(case.node(op, [x], x.array, params, flags))
    with pytest.raises(FormatError, match=message):
        Executor(case.graph, {})


@pytest.mark.parametrize("op", ["Conv2d", "ConvTranspose2d"])
def test_the_empty_batch_that_crashes_xnnpack_is_refused(op):
    case = CASES[f"dynamic_quantized_layer-{op}-QCINT8"]()
    with Executor(case.graph, case.named_data) as executor:
        case.assert_matches(executor.run(case.inputs))
        with pytest.raises(InputError, match="empty batch"):
            executor.run([case.inputs[0][:0]])


def test_a_window_as_large_as_a_dynamic_axis_may_get_is_no_damage():
    case = Case()
    x = case.input(case.normal(1, 80, 3, 1))
    window = Pooling(kernel_width=2**16, stride_width=2**16)
    case.output(case.node(Op.MaxPooling2d, [x], x.array.max(2, keepdims=True), window, SAME_PADDING))
    with Executor(case.graph, {}) as executor:
        case.assert_matches(executor.run(case.inputs))
