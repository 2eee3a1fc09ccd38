"""An operator that states nothing gets the cautious answer, and one that states too much is caught."""

import dataclasses

import pytest
import torch

from tests.lowering import check
from xnnlower import InternalErrorWarning
from xnnlower.backend.builder.elementwise import multiply, subtract, unary
from xnnlower.backend.operators.arithmetic import expm1
from xnnlower.backend.operators.registry import CONFIGS, INTEGRAL, OpConfig, Trait, aten
from xnnlower.serialization.graph import Op


def sinh(x):
    return multiply(subtract(expm1(x), expm1(unary(Op.Negate, x))), 0.5)


def test_an_operator_added_by_the_docs_is_right_before_a_floor(monkeypatch):
    monkeypatch.setitem(CONFIGS, aten.sinh.default, OpConfig(sinh))
    check(torch.sinh, torch.linspace(-9, 9, 50))
    check(lambda x: x.sinh().floor(), torch.arange(1000.0).asinh(), outside=["sinh"], tolerance=0)


@pytest.mark.parametrize(
    ("trait", "claim"),
    [
        (Trait.EXACT, "to be exact"),
        (Trait.ON_INTEGERS, "to be exact"),
        (Trait.SELECTS, "to be exact"),
        (Trait.TAME, "to be tame"),
    ],
)
def test_a_false_claim_is_caught(trait, claim, monkeypatch):
    monkeypatch.setitem(CONFIGS, aten.sinh.default, OpConfig(sinh, trait))
    with pytest.raises(InternalErrorWarning, match=f"claims {claim}, but emits Exp, Tanh"):
        check(torch.sinh, torch.ones(4))


def test_a_mean_that_multiplies_by_a_reciprocal_is_not_exact(monkeypatch):
    config = CONFIGS[aten.mean.dim]
    careless = dataclasses.replace(config, visitor=lambda x, dtype, out, dim: config.visitor(x, dtype, out, False, dim))
    monkeypatch.setitem(CONFIGS, aten.mean.dim, careless)
    with pytest.raises(InternalErrorWarning, match="claims to be exact"):
        check(lambda x: x.mean(0), torch.ones(41, 8))


def test_no_preserved_operator_is_declined_for_a_step():
    """Once it is preserved, an operator may have no kernel to fall back on."""
    stays_inside = Trait.EXACT | INTEGRAL | Trait.NOISY | Trait.QUANTIZATION | Trait.HAS_KERNEL
    preserved = {target: config for target, config in CONFIGS.items() if Trait.PRESERVED in config.traits}
    assert preserved
    assert [target for target, config in preserved.items() if not config.traits & stays_inside] == []
