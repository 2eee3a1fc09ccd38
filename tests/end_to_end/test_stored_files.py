"""Files that earlier releases wrote. They must keep loading, so never write them again: add new ones beside them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.lowering import assert_matches, load_ours, load_stock
from xnnlower import runtime
from xnnlower.backend.tuning import cache

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["float_cnn", "dynamic_attention", "int8_cnn", "int4_linear", "half_mlp"])
@pytest.mark.parametrize("load", [load_stock, load_ours])
def test_pte(name, load):
    arrays = np.load(STORED / f"{name}.npz")
    results = load((STORED / f"{name}.pte").read_bytes())(torch.from_numpy(arrays["input"]))
    assert_matches(results, torch.from_numpy(arrays["eager"]), arrays["tolerance"].item())


def test_source_map():
    assert "0" in {row.module for row in runtime.profile(STORED / "float_cnn.pte", runs=1)}


@pytest.mark.filterwarnings("error")
def test_tuning_cache(monkeypatch):
    monkeypatch.setattr(cache, "machine", lambda: "some CPU")
    known = cache.Cache(STORED / "tuning_v1.json", threads=1)
    assert known.get("FullyConnected [[1, 13, 13, 512], [1000, 512]] [] clamped").keys() == {"direct", "padded outputs"}
