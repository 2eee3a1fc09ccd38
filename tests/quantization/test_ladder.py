"""The choice of precisions from given losses, and the bar that a choice must meet."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from xnnlower.backend.target import Target
from xnnlower.quantization.measuring.accuracy import Bar, output_accuracy
from xnnlower.quantization.quantizer import Quantizer
from xnnlower.quantization.searching.ladder import Border, _cheapest, borders_of, ladder
from xnnlower.quantization.searching.losses import Losses
from xnnlower.quantization.searching.search import options_of
from xnnlower.support.report import no_progress


@pytest.mark.parametrize("seed", range(8))
def test_the_cut_is_the_best_of_all_plans(seed):
    random, parts, precisions = np.random.default_rng(seed), "abcdef", ("float32", "dynamic", "static")
    terms = {part: {x: tuple(random.uniform(0, 0.1, 2) * (x != "static" or 0.3)) for x in precisions} for part in parts}
    borders = [(Border(list(parts[n : n + 2 + n % 2]), n == 0), *random.uniform(0, 0.03, 2)) for n in range(6)]

    def total(choices):
        result = sum(terms[part][x][0] + 0.5 * terms[part][x][1] for part, x in choices.items())
        for border, converting, loss in borders:
            static = [choices[part] == "static" for part in border.parts]
            result += any(static) * (0.5 * loss + converting * (border.has_float_side or not all(static)))
        return result

    plans = (dict(zip(parts, each, strict=True)) for each in itertools.product(precisions, repeat=len(parts)))
    assert total(_cheapest(terms, borders, 0.5)) == pytest.approx(min(map(total, plans)), abs=1e-5)


def cheapest(model, x, target, prefer="speed", lossy=()):
    """The first plan that spares the lossy layers in 8 and 4 bits."""
    quantizer = Quantizer(torch.export.export(model.eval(), (x,)), Target(target), no_progress)
    quantizer.calibrate([[x.numpy()]], (), ())
    options = options_of(quantizer, None)
    of_parts = {(part, x): 1.0 for part in options for x in options[part] if part.name in lossy and "float" not in x}
    rungs = ladder(quantizer, options, Losses(of_parts, dict.fromkeys(borders_of(options), 0.0)), prefer)
    assert set(rungs[-1].choices.values()) == {"float32"}
    return list(next(rung for rung in rungs if rung.noise < 1).choices.values())


def test_the_target_and_the_preference_decide():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), torch.randn(64, 256)
    assert cheapest(model, x, "armv8.2") == ["static"] * 3
    assert cheapest(model, x, "avx2") == cheapest(model, x, "armv8.2", "size") == ["int4"] * 3
    assert cheapest(model, x, "armv8.2", lossy=["1"])[1] == "float16"


def test_conversions_keep_a_cheap_layer_like_its_neighbours():
    def block():
        return nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64), nn.ReLU(), nn.Conv2d(64, 64, 1)

    x = torch.randn(1, 64, 16, 16)
    assert cheapest(nn.Sequential(*block()), x, "armv8") == ["static"] * 3
    assert cheapest(nn.Sequential(*block()), x, "armv8", lossy=["0", "4"])[1] != "static"


def test_figures_of_an_output():
    expected = [[np.array([[3.0, 4.0]])], [np.array([[4.0, 3.0]])]]
    accuracy = output_accuracy("forward", 0, [expected[0], [np.array([[3.0, 4.0]])]], expected, has_classes=True)
    assert (accuracy.sqnr, accuracy.worst_sqnr) == pytest.approx((10 * math.log10(50 / 2), 10 * math.log10(25 / 2)))
    assert (accuracy.cosine, accuracy.worst_cosine, accuracy.top1) == pytest.approx((0.98, 0.96, 0.5))
    classes = output_accuracy("forward", 0, [[np.arange(100).clip(1)]], [[np.arange(100)]], has_classes=False)
    assert (classes.sqnr, classes.cosine) == (pytest.approx(20), None)


def test_bar_holds_for_each_output_and_nearly_for_each_sample():
    def passes(*errors):
        return Bar(20).judge([[np.ones(4), np.ones(4) + error] for error in errors], [[np.ones(4)] * 2] * 100).passed

    assert passes(*[0.09] * 100) and not passes(*[0.11] * 100)
    assert passes(0.14, *[0.01] * 99) and not passes(0.15, *[0.01] * 99) and not passes(math.nan, *[0.0] * 99)
