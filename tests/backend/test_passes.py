"""Each rule fires, keeps the result, and leaves alone a value that something else reads.

A case is a function that returns the value in the middle of the pattern, and the pattern's result.
"""

import collections
import dataclasses
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.backend.test_quantization import decomposed, fake_quantized
from tests.lowering import check
from xnnlower.backend.passes import rewriter, stages  # noqa: F401  (stages imports every rule)

generator = torch.Generator().manual_seed(0)


def constant(*shape):
    return torch.randn(shape, generator=generator)


FILTER, POINTWISE, MATRIX, VECTOR = constant(8, 8, 3, 3), constant(2, 8, 1, 1), constant(96, 8), constant(8)
DEPTHWISE, PATCHES, RAGGED = constant(8, 1, 7, 7), constant(4, 8, 4, 4), constant(58, 64)
CHANNELS, REPEATED = VECTOR[:, None, None], VECTOR.repeat(8, 1)
WIDE = constant(4, 2100).half()
WIDENING = constant(32, 8, 3, 3)
HALF_FILTER = FILTER.half()
VALUES = constant(1, 2, 900, 2)
INTEGERS = (FILTER * 30).to(torch.int8)


def convolved(x):
    return F.conv2d(x, FILTER)


def quantized_filter(coarseness=1):
    return decomposed.dequantize_per_tensor(INTEGERS // coarseness, 0.01, 0, -127, 127, torch.int8)


def dynamic(x):
    parameters = *decomposed.choose_qparams.tensor(x, -128, 127, 1e-4, torch.int8), -128, 127, torch.int8
    return decomposed.dequantize_per_tensor.tensor(decomposed.quantize_per_tensor.tensor(x, *parameters), *parameters)


def q(x, scale=0.04):
    return fake_quantized(x, scale)


@dataclasses.dataclass
class Case:
    first: object
    second: object
    shared_too: bool = False  # The rule repeats no work when the middle value has another reader.
    shape: tuple = (1, 8, 8, 8)
    tolerance: float = 1e-5
    dtype: torch.dtype = torch.float32
    dynamic: tuple = ()
    target: str = "any"
    runtime: str | None = None


CASES = {
    "constant_last": Case(torch.tanh, lambda y: VECTOR * y, True),
    "subtract_as_add": Case(torch.tanh, lambda y: y - VECTOR, True),
    "shrink_repeated_constant": Case(torch.tanh, lambda y: y + REPEATED, True),
    "drop_neutral_operand": Case(torch.tanh, lambda y: y * 1.0, True),
    "limit_as_clamp": Case(torch.tanh, lambda y: torch.minimum(y, torch.tensor(0.2)), True),
    "fuse_clamp": Case(convolved, F.relu6),
    "square": Case(torch.tanh, lambda y: y * y, True),
    "cancel_negations": Case(torch.neg, torch.neg, True),
    "merge_factors": Case(lambda x: x * 3, lambda y: y * VECTOR),
    "move_scalar_toward_weights": Case(lambda x: x[..., :4] @ x[..., :4, :], lambda y: y * 0.25),
    "divide_product_by_multiplying": Case(convolved, lambda y: y / 3, True),
    "recognize_hardswish": Case(lambda x: x * F.relu6(x + 3), lambda y: y / 6),
    "fold_shift_into_bias": Case(convolved, lambda y: y + CHANNELS),
    "fold_scale_into_filter": Case(convolved, lambda y: y * CHANNELS),
    "fold_affine_into_next_filter": Case(
        lambda x: F.layer_norm(x, (8,), VECTOR, VECTOR), lambda y: F.linear(y, MATRIX)
    ),
    "fold_padding_into_convolution": Case(lambda x: F.pad(convolved(x), (1, 2, 0, 1)), convolved, True),
    "fold_input_scale_into_filter": Case(lambda x: x / CHANNELS.abs(), lambda y: convolved(y - CHANNELS)),
    "tile_narrow_constant": Case(torch.tanh, lambda y: y + VECTOR[:3], True, (40, 40, 3)),
    "enlarge_rows_after_transposing": Case(convolved, lambda y: F.interpolate(y, (13, 16), mode="bilinear"), True),
    "pool_before_linear": Case(
        lambda x: F.conv2d(convolved(x).tanh(), POINTWISE, VECTOR[:2]), lambda y: F.avg_pool2d(y, 2)
    ),
    "narrow_channels_before_pooling": Case(
        lambda x: F.avg_pool2d(convolved(x), 3, 1, 1), lambda y: F.conv2d(y, POINTWISE, VECTOR[:2]).relu()
    ),
    "merge_reshapes": Case(lambda x: F.layer_norm(x, (8, 8)), lambda y: y.flatten().softmax(0), True),
    "broadcast_instead_of_reshaping": Case(lambda x: x.flatten(0, 2).softmax(1), lambda y: y + y.flatten()[:8], True),
    "merge_transposes": Case(
        lambda x: convolved(x).flatten(1)[:, torch.arange(288)], lambda y: convolved(y.view(1, 8, 6, 6)), True
    ),
    "merge_slices": Case(lambda x: x[:, 1:], lambda y: y[:, 2:5, 1:], True),
    "merge_pads": Case(lambda x: F.pad(x, (1, 0)), lambda y: F.pad(y, (0, 0, 2, 0))),
    "slice_inside_one_part": Case(lambda x: torch.cat([x, x.tanh()], 1), lambda y: y[:, 9:12], True),
    "flatten_concatenations": Case(
        lambda x: torch.cat([x, x.tanh()], 1), lambda y: torch.cat([y, FILTER[:1, :1, :1, :1].expand(1, 1, 8, 8)], 1)
    ),
    "rejoin_adjacent_slices": Case(torch.tanh, lambda y: torch.cat([y[:, :2], y[:, 2:5], y[:, 6:]], 1), True),
    "crop_in_window": Case(lambda x: F.conv2d(x, FILTER, padding=2), lambda y: y[..., :-2], dynamic=(3,)),
    "split_fused_linear": Case(lambda x: F.linear(x, MATRIX), lambda y: y[..., :32] * y[..., 32:64] + y[..., 64:]),
    "gather_columns_as_rows": Case(torch.tanh, lambda y: y.flip(-1), True),
    "interleave_by_transposing": Case(torch.tanh, lambda y: torch.stack([y, y.exp(), -y], -1), True),
    "take_column_by_transposing": Case(torch.tanh, lambda y: y[..., 1::2], True),
    "embed_patches_by_linear": Case(torch.tanh, lambda y: F.conv2d(y, PATCHES, VECTOR[:4], stride=4), True),
    "split_large_depthwise": Case(torch.tanh, lambda y: F.conv2d(y, DEPTHWISE, VECTOR, 2, 3, groups=8).relu(), True),
    "average_padded_image_by_convolution": Case(convolved, lambda y: F.avg_pool2d(y, 3, 2, 1), True),
    "scale_and_shift_in_one_pass": Case(lambda x: x * VECTOR, lambda y: (y + VECTOR).relu()),
    "average_last_axis_by_linear": Case(torch.tanh, lambda y: y.mean(-1), True),
    "softmax_of_two_by_sigmoid": Case(lambda x: 40 * x[:, :2], lambda y: y.softmax(1), True),
    "avoid_narrow_kernel": Case(lambda x: x.flatten(2), lambda y: F.linear(y, RAGGED), True),
    "fill_last_neon_tile": Case(lambda x: x.flatten(2), lambda y: F.linear(y, RAGGED), True, target="armv8"),
    "cut_channels_after_striding": Case(
        lambda x: F.conv2d(convolved(x), MATRIX[:, :, None, None]),
        lambda y: F.conv2d(y[:, :90], MATRIX[:90].view(90, 1, 2, 4), MATRIX[:90, 0], 2, groups=90).relu(),
        True,
    ),
    "pool_before_joining": Case(
        lambda x: torch.cat([F.conv2d(x, MATRIX[:, :, None, None]), F.conv2d(x, MATRIX[:64, :, None, None]).tanh()], 1),
        lambda y: F.max_pool2d(y, 3, 2, 1),
    ),
    "pool_before_clamping": Case(lambda x: convolved(x).tanh().clamp(-0.5, 0.9), lambda y: F.max_pool2d(y, 3, 2, 1)),
    "pad_whole_rows": Case(torch.tanh, lambda y: F.pad(y, (0, 0, 2, 1, 0, 3), value=2), True),
    "multiply_before_enlarging": Case(
        lambda x: F.interpolate(F.conv2d(x, WIDENING), scale_factor=2),
        lambda y: F.conv2d(y, WIDENING.transpose(0, 1), VECTOR, padding=1),
        True,
    ),
    "attend_in_blocks": Case(lambda x: (x @ x.mT + x[..., :1]).softmax(-1), lambda y: y @ VALUES, shape=(1, 2, 900, 4)),
    "cancel_round_trip": Case(lambda x: q(x), lambda y: q(y[:, 1:]), True),
    "widen_later": Case(q, lambda y: y[:, 1:].tanh(), True),
    "narrow_earlier": Case(lambda x: torch.cat([x.tanh(), x], 1), q, tolerance=3e-2),
    "run_in_half": Case(torch.tanh, torch.sigmoid, True, tolerance=1e-2, dtype=torch.float16),
    "split_long_sum": Case(torch.tanh, lambda y: F.linear(y, WIDE), True, (2, 2100), 1e-2, torch.float16),
    "quantize_layer": Case(lambda x: F.conv2d(q(x), quantized_filter()), lambda y: q(y, 0.1), tolerance=3e-2),
    "quantize_arithmetic": Case(lambda x: q(x) + q(x, 0.05), lambda y: q(y, 0.07), tolerance=3e-2),
    "quantize_silu": Case(lambda x: F.silu(q(x)), lambda y: q(y, 0.03), tolerance=1.2e-2),
    "clamp_after_quantizing": Case(F.relu, q, tolerance=3e-2),
    "quantize_single_input": Case(lambda x: q(x).tanh(), lambda y: q(y, 0.01), tolerance=3e-2),
    "quantize_dynamically_later": Case(dynamic, lambda y: F.conv2d(y, quantized_filter()), True, tolerance=3e-2),
    "quantize_layer_dynamically": Case(dynamic, lambda y: F.conv2d(y, quantized_filter()), True, tolerance=3e-2),
    "settle_through_bytes": Case(torch.sqrt, lambda y: y.abs().isnan(), True),
    "silu_by_tanh": Case(convolved, F.silu, True, target="armv8"),
    "interleave_through_rows": Case(
        lambda x: F.conv2d(x, WIDENING),
        lambda y: F.conv2d(F.channel_shuffle(y, 2), WIDENING.transpose(0, 1)),
        True,
        target="armv8",
    ),
    "keep_static_filter_in_8_bits": Case(
        lambda x: F.linear(q(x), quantized_filter(16)[..., 0, 0]),
        lambda y: q(y, 0.01),
        True,
        tolerance=3e-2,
        target="armv8.6",
    ),
    "compose_wave": Case(torch.tanh, torch.sin, True, runtime="1.0"),
    "compute_in_float": Case(torch.tanh, torch.sigmoid, True, tolerance=1e-2, dtype=torch.half, runtime="1.1"),
    "widen_half_filter_of_convolution": Case(
        torch.tanh, lambda y: F.conv2d(y, HALF_FILTER), True, tolerance=1e-2, dtype=torch.half
    ),
    "lengthen_narrow_deconvolution": Case(
        lambda x: x[..., :1, :1], lambda y: F.conv_transpose2d(y, FILTER, None, 4, 1), True
    ),
    "read_constant": Case(torch.tanh, lambda y: y * VECTOR, True),
    "fold_constant": Case(torch.tanh, lambda y: F.batch_norm(y, VECTOR, VECTOR.abs()), True),
    "fold_filter": Case(torch.tanh, lambda y: F.linear(y, VECTOR.expand(9000, 8)), True, (2, 8)),
    "gather_by_slices": Case(torch.tanh, lambda y: y.flip(1), True),
    "pool_for_indices": Case(torch.tanh, lambda y: y.argmax(1).int(), True),
    "fold_two_products": Case(convolved, lambda y: F.conv2d(y, POINTWISE)),
    "keep_in_float": Case(dynamic, torch.tanh, True, tolerance=3e-2),
    "widen_filter_of_float_convolution": Case(torch.tanh, lambda y: F.conv2d(y, quantized_filter()), True),
    "weight_only_linear": Case(torch.tanh, lambda y: F.linear(y, quantized_filter()[..., 0, 0], VECTOR), True),
    "change_rank_without_reshape": Case(torch.tanh, lambda y: y[0], True, dynamic=(2, 3)),
    "read_right_factor_transposed": Case(torch.tanh, lambda y: y @ convolved(F.pad(y, [1] * 4)), True),
    "pad_apart_from_half": Case(
        torch.tanh, lambda y: F.pad(y, (1, 0), value=2), True, tolerance=1e-2, dtype=torch.half
    ),
}


@pytest.fixture
def fired(monkeypatch):
    counts = collections.Counter()

    class CountingSweep(rewriter._Sweep):
        def run(self):
            outputs = super().run()
            counts.update(self.fired)
            return outputs

    monkeypatch.setattr(rewriter, "_Sweep", CountingSweep)
    return counts


@pytest.mark.parametrize("name", CASES)
def test_rule(name, fired):
    case = CASES[name]
    x = torch.randn(case.shape, dtype=case.dtype)
    options = {
        "tolerance": case.tolerance,
        "target": case.target,
        "runtime": case.runtime,
        "dynamic": [dict.fromkeys(case.dynamic, torch.export.Dim.AUTO)],
    }
    check(lambda x: case.second(case.first(x)), x, **options)
    assert fired[name]
    fired.clear()
    check(lambda x: (middle := case.first(x), case.second(middle)), x, **options)
    assert case.shared_too or not fired[name]


def test_every_rule_has_a_case():
    modules = [module for name, module in sys.modules.items() if name.startswith("xnnlower.backend.passes")]
    assert {rule.apply.__name__ for rule in rewriter.rules_of(*modules)} == set(CASES)


def test_equal_nodes_merge_and_unread_ones_go():
    assert check(lambda x: (x.tanh() + x.tanh(), x.exp() + x)[0], torch.randn(3)).ops == {"Tanh": 1, "Add": 1}


def test_transposes_around_a_reshape_that_cuts_across_them_stay():
    assert check(lambda x: F.max_pool1d(x.T.reshape(33, 6), 4, 1, 1, 2), torch.randn(33, 6)).ops["MaxPooling2d"] == 1


def test_a_norms_weight_and_a_gain_are_one_product():
    assert check(lambda x: x.tanh() * VECTOR * VECTOR.exp(), torch.randn(4, 8)).ops["Multiply"] == 1


def test_a_softmax_of_two_scores_is_taken_into_their_layer():
    lowered = check(lambda x: F.linear(x, MATRIX[:2], VECTOR[:2]).softmax(1), torch.randn(64, 8))
    assert lowered.ops == {"FullyConnected": 1, "Sigmoid": 1}


def test_projections_that_quantize_their_input_stay_one_linear():
    integers = (MATRIX * 30).to(torch.int8)

    def model(x):
        y = F.linear(dynamic(x), decomposed.dequantize_per_tensor(integers, 0.01, 0, -127, 127, torch.int8))
        return y[..., :32] + y[..., 32:64] + y[..., 64:]

    assert check(model, torch.randn(1, 4, 8), tolerance=3e-2).ops["FullyConnected"] == 1


def test_a_shift_that_cancels_a_large_mean_is_not_folded():
    check(lambda x: F.linear(x - 10_000, MATRIX), torch.randn(4, 8) + 10_000)


def test_results_are_the_same_without_passes():
    def model(x):
        return F.avg_pool2d(
            F.conv2d(F.layer_norm(x, (8,), VECTOR), DEPTHWISE, VECTOR, padding=3, groups=8).relu(), 3, 1, 1
        )

    x = torch.randn(1, 8, 8, 8)
    assert check(model, x, optimize=False).ops != check(model, x).ops
